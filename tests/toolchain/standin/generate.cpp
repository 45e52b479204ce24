// Usage: generate libQnnHtp.so context.bin
// Composes the model.cpp that it is linked with for SM8650, with 8 MB of VTCM and 4 HVX threads, at optimization level 3.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "QnnModel.hpp"

using namespace qnn_wrapper_api;

extern "C" ModelError_t QnnModel_composeGraphs(void*, QNN_INTERFACE_VER_TYPE, void*, const GraphConfigInfo_t**,
                                               uint32_t, GraphInfoPtr_t**, uint32_t*, bool, QnnLog_Callback_t,
                                               QnnLog_Level_t);

#define MUST(call) if (auto code = (uint64_t)(call)) { fprintf(stderr, "%s gave %lu\n", #call, code); exit(1); }

struct Provider { char versions[40]; QNN_INTERFACE_VER_TYPE table; };
struct Setting { uint32_t option, early, number; float real; char rest[112]; };

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  MUST(!library);
  Provider** providers;
  uint32_t count;
  MUST(((uint64_t (*)(Provider***, uint32_t*))dlsym(library, "QnnInterface_getProviders"))(&providers, &count));
  const QNN_INTERFACE_VER_TYPE table = providers[0]->table;

  Setting soc{0, 57, 57}, level{1, 0, 3, 3.0f}, vtcm{3, 0, 8}, threads{6, 0, 4};
  QnnGraph_Config_t socConfig{0, &soc}, levelConfig{0, &level}, vtcmConfig{0, &vtcm}, threadsConfig{0, &threads};
  const QnnGraph_Config_t* deviceConfigs[] = {&socConfig, nullptr};
  const QnnGraph_Config_t* graphConfigs[] = {&levelConfig, &vtcmConfig, &threadsConfig, nullptr};
  const GraphConfigInfo_t info{graphConfigs}, *infos = &info;

  void *none = nullptr, *backend, *device, *context;
  GraphInfoPtr_t* graphs;
  MUST(table.call(1, none, none, &backend));
  MUST(table.call(40, none, deviceConfigs, &device));
  MUST(table.call(9, backend, device, none, &context));
  MUST(QnnModel_composeGraphs(backend, table, context, &infos, 1, &graphs, &count, false, nullptr, 0));
  MUST(table.call(19, graphs[0], none, none));

  uint64_t size, written;
  MUST(table.call(11, context, &size));
  std::vector<char> binary(size);
  MUST(table.call(12, context, binary.data(), size, &written));
  FILE* file = fopen(arguments[2], "wb");
  MUST(!file || fwrite(binary.data(), 1, written, file) != written || fclose(file));
  _Exit(0);
}
