/* What runs on the device. Without an argument it prints the runtime's version. Given a binary, it loads that
 * and answers requests on its standard input and output, until that input closes.
 *
 * A blob is a 64-bit length and that many bytes. A request is a graph's name, a number of runs, and a name and
 * data for each input. The reply is a name and data for each output, and each run's nanoseconds. */
#include "qnn_loader.h"
#ifndef WITHOUT_LIBC_HEADERS
#include <poll.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>
#endif

#define PEER_HUNG_UP 0x2000
static int replies;

static void take(void *data, size_t size) {
  for (long got; size; size -= got, data = (char *)data + got)
    if ((got = read(0, data, size)) <= 0) _exit(0);
}

static void give(const void *data, size_t size) {
  for (long sent; size; size -= sent, data = (const char *)data + sent)
    if ((sent = write(replies, data, size)) <= 0) _exit(0);
}

static uint64_t take_number(void) {
  uint64_t number;
  take(&number, sizeof number);
  return number;
}

static char *take_name(void) {
  uint64_t size = take_number();
  char *name = allocate(size);
  take(name, size);
  return name;
}

static void give_blob(const void *data, uint64_t size) {
  give(&size, sizeof size);
  give(data, size);
}

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

/* A graph may run for long, and must not outlive the connection. */
static void *end_with_the_connection(void *unused) {
  struct pollfd input = {0, PEER_HUNG_UP, 0};
  while (poll(&input, 1, -1) < 1) continue;
  _exit(0);
}

static void answer(Qnn *qnn) {
  char *name = take_name();
  Graph *graph = qnn_graph(qnn, name);
  uint64_t runs = take_number(), *times = allocate(runs * sizeof *times);
  for (uint32_t n = 0; n < graph->input_count; n++) {
    free(name);
    Tensor *input = qnn_tensor(graph->inputs, graph->input_count, name = take_name());
    if (take_number() != input->bytes) fail("an input has another size", name);
    take(input->data, input->bytes);
  }
  for (uint64_t n = 0; n < runs; n++) {
    uint64_t start = now();
    qnn_run(qnn, graph);
    times[n] = now() - start;
  }
  for (Tensor *output = graph->outputs; output < graph->outputs + graph->output_count; output++) {
    give_blob(output->name, strlen(output->name));
    give_blob(output->data, output->bytes);
  }
  give_blob(times, runs * sizeof *times);
  free(times);
  free(name);
}

int main(int count, char **arguments) {
  replies = dup(1);
  dup2(2, 1); /* The libraries print. */
  if (count < 2) {
    const char *build;
    Function *htp = qnn_backend();
    check("backendGetBuildId", CALL(htp, 4, &build));
    dprintf(replies, "build=%s\n", build);
    _exit(0);
  }
  pthread_t watcher;
  pthread_create(&watcher, 0, end_with_the_connection, 0);
  Qnn qnn = qnn_load(arguments[1]);
  dprintf(replies, "\nhtpforge is ready\n");
  for (;;) answer(&qnn);
}
