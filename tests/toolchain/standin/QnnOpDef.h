// Test-only stand-in: just the types that a model.cpp names, laid out as src/htpforge/qnn/sdk/capi.py has them.
#pragma once
#include <cstdarg>
#include <cstdint>

#define QNN_API __attribute__((visibility("default")))

enum : uint32_t {
  QNN_TENSOR_VERSION_2 = 2, QNN_OPCONFIG_VERSION_1 = 1,
  QNN_TENSOR_DATA_FORMAT_DENSE = 0, QNN_TENSORMEMTYPE_RAW = 0, QNN_SPARSE_LAYOUT_UNDEFINED = 0x7fffffff,
  QNN_PARAMTYPE_SCALAR = 0, QNN_PARAMTYPE_TENSOR = 1,
  QNN_DEFINITION_DEFINED = 1, QNN_DEFINITION_UNDEFINED = 0x7fffffff,
  QNN_QUANTIZATION_ENCODING_SCALE_OFFSET = 0, QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET = 1,
  QNN_QUANTIZATION_ENCODING_UNDEFINED = 0x7fffffff,
  QNN_TENSOR_TYPE_APP_WRITE = 0, QNN_TENSOR_TYPE_APP_READ = 1, QNN_TENSOR_TYPE_NATIVE = 3,
  QNN_TENSOR_TYPE_STATIC = 4, QNN_TENSOR_TYPE_NULL = 5,
#define WIDTHS(family, code) \
  QNN_DATATYPE_##family##_8 = code + 0x08, QNN_DATATYPE_##family##_16 = code + 0x16, \
  QNN_DATATYPE_##family##_32 = code + 0x32, QNN_DATATYPE_##family##_64 = code + 0x64
  WIDTHS(INT, 0x000), WIDTHS(UINT, 0x100), WIDTHS(FLOAT, 0x200),
  WIDTHS(SFIXED_POINT, 0x300), WIDTHS(UFIXED_POINT, 0x400), WIDTHS(BOOL, 0x500)
#undef WIDTHS
};

struct Qnn_ScaleOffset_t { float scale; int32_t offset; };

struct Quantization {
  uint32_t definition, encoding;
  union {
    Qnn_ScaleOffset_t scaleOffsetEncoding;
    struct { int32_t axis; uint32_t numScaleOffsets; Qnn_ScaleOffset_t* scaleOffset; } axisScaleOffsetEncoding;
    char widest[32];
  };
};

struct TensorBody {
  uint32_t id;
  const char* name;
  uint32_t type, dataFormat, dataType;
  Quantization quantizeParams;
  uint32_t rank;
  uint32_t* dimensions;
  uint32_t memType;
  union { struct { void* data; uint32_t dataSize; } clientBuf; };
  uint8_t* isDynamicDimensions;
  struct { uint32_t layout; struct { uint32_t numSpecifiedElements, numSparseDimensions; } hybridCoo; } sparseParams;
  uint8_t isProduced;
};

struct Qnn_Tensor_t { uint32_t version; union { TensorBody v2; }; };

struct Qnn_Scalar_t {
  uint32_t type;
  union {
    float floatValue;
    uint8_t bool8Value, uint8Value; int8_t int8Value;
    uint16_t uint16Value; int16_t int16Value;
    uint32_t uint32Value; int32_t int32Value;
    uint64_t uint64Value; int64_t int64Value;
  };
};

struct Qnn_Param_t {
  uint32_t paramType;
  const char* name;
  union { Qnn_Scalar_t scalarParam; Qnn_Tensor_t tensorParam; };
};

static_assert(sizeof(Qnn_Tensor_t) == 144 && sizeof(Qnn_Param_t) == 160, "not the library's layout");

struct QnnGraph_Config_t { uint32_t option; const void* setting; };
using Qnn_BackendHandle_t = void*;
using Qnn_ContextHandle_t = void*;
using QnnLog_Level_t = uint32_t;
using QnnLog_Callback_t = void (*)(const char*, uint32_t, uint64_t, va_list);

// The library's function table.
struct QNN_INTERFACE_VER_TYPE {
  void* slots[49];
  template <class... Arguments> uint64_t call(int slot, Arguments... arguments) const {
    return reinterpret_cast<uint64_t (*)(Arguments...)>(slots[slot])(arguments...);
  }
};
