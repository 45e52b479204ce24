// Test-only stand-in for the SDK's model wrapper: it passes a model.cpp's calls on to the real library.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "QnnOpDef.h"

#define VALIDATE(call, status) do { if ((status = (call))) return status; } while (0)
#define WEIGHT_EDGE(symbol) ({ extern uint8_t symbol[]; (uint8_t*)symbol; })
#define BINVARSTART(name) WEIGHT_EDGE(_binary_obj_binary_##name##_raw_start)
#define BINLEN(name) \
  (uint32_t)(WEIGHT_EDGE(_binary_obj_binary_##name##_raw_end) - WEIGHT_EDGE(_binary_obj_binary_##name##_raw_start))

namespace qnn_wrapper_api {

enum ModelError_t { MODEL_NO_ERROR, MODEL_REFUSED, MODEL_BAD_NAME };
struct GraphConfigInfo_t { const QnnGraph_Config_t** configs; };
using GraphInfoPtr_t = void*;  // here, just the graph's handle

class QnnModel {
 public:
  void* graph = nullptr;

  ModelError_t initialize(void* backend, QNN_INTERFACE_VER_TYPE table, void* context, const char* name, bool,
                          bool, const QnnGraph_Config_t** configs) {
    backend_ = backend;
    table_ = table;
    return table.call(15, context, name, configs, &graph) ? MODEL_REFUSED : MODEL_NO_ERROR;
  }

  ModelError_t addTensor(const char*, Qnn_Tensor_t tensor) { return create(tensor); }

  ModelError_t addNode(uint32_t version, const char* name, const char* package, const char* type,
                       Qnn_Param_t* params, uint32_t paramCount, const char** inputNames, uint32_t inputCount,
                       Qnn_Tensor_t* outputs, uint32_t outputCount) {
    ModelError_t status;
    std::vector<Qnn_Tensor_t> inputs;
    for (uint32_t i = 0; i < inputCount; ++i) {
      if (!tensors_.count(inputNames[i])) return MODEL_BAD_NAME;
      inputs.push_back(tensors_[inputNames[i]]);
    }
    for (uint32_t i = 0; i < paramCount; ++i)
      if (params[i].paramType == QNN_PARAMTYPE_TENSOR) VALIDATE(create(params[i].tensorParam), status);
    for (uint32_t i = 0; i < outputCount; ++i) VALIDATE(create(outputs[i]), status);
    Op op{version, name, package, type, paramCount, params, inputCount, inputs.data(), outputCount, outputs};
    return table_.call(7, backend_, op) || table_.call(18, graph, op) ? MODEL_REFUSED : MODEL_NO_ERROR;
  }

 private:
  struct Op {
    uint32_t version;
    const char *name, *package, *type;
    uint32_t paramCount; Qnn_Param_t* params;
    uint32_t inputCount; Qnn_Tensor_t* inputs;
    uint32_t outputCount; Qnn_Tensor_t* outputs;
  };

  template <class T> static void outlive(T*& items, size_t count) {
    if (items) items = (new std::vector<T>(items, items + count))->data();
  }

  // A model.cpp's arrays are locals, and the library keeps pointers to them. The copies are never freed.
  ModelError_t create(Qnn_Tensor_t& tensor) {
    TensorBody& body = tensor.v2;
    if (tensors_.count(body.name)) return MODEL_BAD_NAME;
    outlive(body.dimensions, body.rank);
    auto* data = static_cast<uint8_t*>(body.clientBuf.data);
    outlive(data, body.clientBuf.dataSize);
    body.clientBuf.data = data;
    auto& perAxis = body.quantizeParams.axisScaleOffsetEncoding;
    if (body.quantizeParams.encoding == QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET)
      outlive(perAxis.scaleOffset, perAxis.numScaleOffsets);
    if (table_.call(24, graph, &tensor)) return MODEL_REFUSED;
    tensors_[body.name] = tensor;
    return MODEL_NO_ERROR;
  }

  void* backend_ = nullptr;
  QNN_INTERFACE_VER_TYPE table_;
  std::map<std::string, Qnn_Tensor_t> tensors_;
};

inline ModelError_t getQnnGraphConfigFromInfo(const char*, const GraphConfigInfo_t** infos, uint32_t count,
                                              const QnnGraph_Config_t**& configs) {
  configs = count ? infos[0]->configs : nullptr;
  return MODEL_NO_ERROR;
}

inline ModelError_t getGraphInfoFromModels(QnnModel* models, uint32_t, GraphInfoPtr_t** graphs) {
  *graphs = new GraphInfoPtr_t(models[0].graph);
  return MODEL_NO_ERROR;
}

inline ModelError_t freeGraphsInfo(GraphInfoPtr_t** graphs, uint32_t) {
  delete *graphs;
  return MODEL_NO_ERROR;
}

}  // namespace qnn_wrapper_api
