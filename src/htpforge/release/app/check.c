/* Runs this bundle's golden pairs for a chip, with QNN's C API. In the bundle's folder:
 *
 *   cc -Iinclude examples/check.c -o check -ldl && LD_LIBRARY_PATH=QNN_LIBRARIES ./check SM8650
 *
 * On a device, ADSP_LIBRARY_PATH must name the folder of the skeleton library too. */
#include "graphs.h"
#include "qnn_loader.h"

static int is_for(const HtpGraph *graph, const char *chip) {
  for (const char *const *name = graph->chips; *name; name++)
    if (!strncmp(*name, chip, strlen(*name))) return 1; /* SM8650-AC is an SM8650. */
  return 0;
}

static char *golden(const HtpTensor *described, const Tensor *tensor) {
  size_t size;
  char *data = read_file(described->golden, &size);
  if (size != tensor->bytes) fail("the golden file has another size", described->golden);
  return data;
}

int main(int count, char **arguments) {
  if (count != 2) fail("usage", "check CHIP");
  Qnn qnn;
  const char *loaded = NULL;
  int wrong = 0;
  for (const HtpGraph *each = htp_graphs; each < htp_graphs + HTP_GRAPH_COUNT; each++) {
    if (!is_for(each, arguments[1]) || !each->inputs->golden) continue;
    if (!loaded || strcmp(loaded, each->binary)) qnn = qnn_load(loaded = each->binary);
    Graph *graph = qnn_graph(&qnn, each->name);
    for (const HtpTensor *input = each->inputs; input < each->inputs + each->input_count; input++) {
      Tensor *tensor = qnn_tensor(graph->inputs, graph->input_count, input->name);
      memcpy(tensor->data, golden(input, tensor), tensor->bytes);
    }
    qnn_run(&qnn, graph);
    for (const HtpTensor *output = each->outputs; output < each->outputs + each->output_count; output++) {
      Tensor *tensor = qnn_tensor(graph->outputs, graph->output_count, output->name);
      int differs = memcmp(tensor->data, golden(output, tensor), tensor->bytes) != 0;
      printf("%s %s %s: %s\n", each->binary, each->name, output->name, differs ? "DIFFERENT" : "identical");
      wrong |= differs;
    }
  }
  if (!loaded) fail("the bundle has no binary for", arguments[1]);
  return wrong;
}
