/* Loads a context binary with QNN's C API, and runs its graphs. It needs no header of Qualcomm's.
 * The layouts are those of 64-bit hosts, for QNN 2.47 to 2.51. Every failure ends the program. */
#ifdef WITHOUT_LIBC_HEADERS
#include "bionic.h"
#else
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#endif

typedef struct {
  uint32_t version, unused0, id;
  const char *name;
  uint32_t role, format, type, unused1, definition, encoding;
  uint64_t quantization[4];
  uint32_t rank, *sizes, memory;
  void *data;
  uint32_t bytes;
  uint64_t unused2[3];
} Tensor;

typedef struct {
  uint32_t version;
  const char *name;
  uint32_t input_count;
  Tensor *inputs;
  uint32_t output_count;
  Tensor *outputs;
  uint64_t unused[5];
} Graph;

typedef struct {
  uint32_t version;
  uint64_t unused0[11];
  uint32_t graph_count;
  Graph *graphs;
  uint64_t unused1[3];
  uint32_t soc_id;
} Binary;

_Static_assert(sizeof(Tensor) == 144 && sizeof(Graph) == 88 && sizeof(Binary) == 144, "a 64-bit host is needed");

/* A function of a library's table. All take words, and give 0 or an error. */
typedef uint64_t (*Function)(const void *, const void *, const void *, const void *, const void *,
                             const void *, const void *);
#define CALL(table, slot, ...) CALL_(table[slot], __VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define CALL_(f, a, b, c, d, e, g, h, ...) f(W(a), W(b), W(c), W(d), W(e), W(g), W(h))
#define W(x) ((const void *)(uintptr_t)(x))

typedef struct {
  Function *htp;
  void *context;
  Binary *binary;
} Qnn;

static void fail(const char *what, const char *detail) {
  dprintf(2, "failed: %s: %s\n", what, detail ? detail : "");
  exit(1);
}

static void check(const char *call, uint64_t error) {
  char number[32];
  snprintf(number, sizeof number, "error %u", (unsigned)(error & 0xffff));
  if (error) fail(call, number);
}

static void *allocate(size_t size) {
  void *memory = calloc(size + 1, 1);
  if (!memory) fail("memory", "there is too little");
  return memory;
}

static char *read_file(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) fail("cannot read", path);
  char *data = allocate(*size = ftell(file));
  if (fseek(file, 0, SEEK_SET) || fread(data, 1, *size, file) != *size) fail("cannot read", path);
  fclose(file);
  return data;
}

/* A library's table of functions, which starts `offset` words into its one provider. */
static Function *functions(const char *library, const char *symbol, int offset) {
  void *handle = dlopen(library, RTLD_NOW);
  if (!handle) fail("library", dlerror());
  uint64_t (*providers)(uint64_t ***, uint32_t *) = dlsym(handle, symbol), **found;
  uint32_t count = 0;
  if (!providers || providers(&found, &count) || !count) fail("library", library);
  return (Function *)(found[0] + offset);
}

static Function *qnn_backend(void) { return functions("libQnnHtp.so", "QnnInterface_getProviders", 5); }

static void log_line(const char *format, uint32_t level, uint64_t time, va_list arguments) {
  vdprintf(2, format, arguments);
  dprintf(2, "\n");
}

static Qnn qnn_load(const char *path) {
  Qnn qnn = {qnn_backend(), 0, 0};
  Function *system = functions("libQnnSystem.so", "QnnSystemInterface_getProviders", 4);
  void *reader, *log, *backend, *device, *configs[2] = {0};
  size_t size;
  char *data = read_file(path, &size);
  check("systemContextCreate", CALL(system, 0, &reader));
  check("systemContextGetMetadata", CALL(system, 2, reader, data, size, &qnn.binary));
  if (qnn.binary->version != 3) fail("the binary's metadata", "its layout is not known");
#ifdef __x86_64__ /* The emulator is told which chip to be. */
  static uint32_t setting[32];
  static void *config[16] = {0, setting};
  setting[1] = setting[2] = qnn.binary->soc_id;
  configs[0] = config;
#endif
  check("logCreate", CALL(qnn.htp, 25, log_line, 1, &log));
  check("backendCreate", CALL(qnn.htp, 1, log, 0, &backend));
  check("deviceCreate", CALL(qnn.htp, 40, log, configs[0] ? configs : 0, &device));
  check("contextCreateFromBinary", CALL(qnn.htp, 13, backend, device, 0, data, size, &qnn.context, 0));
  return qnn;
}

/* Each of its tensors has a buffer of its own, in `data`. */
static Graph *qnn_graph(Qnn *qnn, const char *name) {
  for (Graph *graph = qnn->binary->graphs; graph < qnn->binary->graphs + qnn->binary->graph_count; graph++) {
    if (strcmp(graph->name, name)) continue;
    for (uint32_t n = 0; n < graph->input_count + graph->output_count; n++) {
      Tensor *tensor = n < graph->input_count ? graph->inputs + n : graph->outputs + n - graph->input_count;
      if (tensor->data) continue;
      tensor->bytes = ((tensor->type >> 4 & 15) * 10 + (tensor->type & 15)) / 8; /* 0x16 is 16 bits. */
      for (uint32_t axis = 0; axis < tensor->rank; axis++) tensor->bytes *= tensor->sizes[axis];
      tensor->memory = 0;
      tensor->data = allocate(tensor->bytes);
    }
    return graph;
  }
  fail("there is no graph", name);
  return 0;
}

static Tensor *qnn_tensor(Tensor *tensors, uint32_t count, const char *name) {
  while (count--)
    if (!strcmp(tensors[count].name, name)) return tensors + count;
  fail("there is no tensor", name);
  return 0;
}

static void qnn_run(Qnn *qnn, Graph *graph) {
  void *handle = NULL;
  check("graphRetrieve", CALL(qnn->htp, 20, qnn->context, graph->name, &handle));
  check("graphExecute",
        CALL(qnn->htp, 21, handle, graph->inputs, graph->input_count, graph->outputs, graph->output_count, 0, 0));
}
