"""The protobuf messages of Paddle's files, with only the fields that conversion needs."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from htpforge.paddle.program import DTYPE_CODES, Malformed, TensorType

# Each field is `number name type`; a star makes it repeated. Text is read as bytes and decoded by the reader.
_MESSAGES = {
    "Program": "1 blocks Block*",
    "Block": "3 variables Variable*, 4 ops Op*",
    "Variable": "1 name bytes, 2 type VariableType, 3 persistable bool",
    "VariableType": "1 kind int32, 3 dense Dense",
    "Dense": "1 tensor Tensor",
    "Tensor": "1 dtype int32, 2 dims int64*",
    "Op": "1 inputs Slot*, 2 outputs Slot*, 3 type bytes, 4 attributes Attribute*",
    "Slot": "1 name bytes, 2 variables bytes*",
    "Attribute": (
        "1 name bytes, 2 kind int32, 3 int int32, 4 float float, 5 string bytes, 6 ints int32*, "
        "7 floats float*, 8 strings bytes*, 10 bool bool, 11 bools bool*, 12 block int32, 13 long int64, "
        "14 blocks int32*, 15 longs int64*, 16 doubles double*, 17 variable bytes, 18 variables bytes*, "
        "19 double double, 20 scalar Scalar, 21 scalars Scalar*"
    ),
    "Scalar": "1 kind int32, 2 bool bool, 3 long int64, 4 double double",
}


def _message_classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            label = field_type.LABEL_REPEATED if kind.endswith("*") else field_type.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            kind = kind.rstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _message_classes()
ProgramMessage = _CLASSES["Program"]
TensorMessage = _CLASSES["Tensor"]


def tensor_type(message: Any) -> TensorType:
    if message.dtype not in DTYPE_CODES:
        raise Malformed(f"{message.dtype} is not the code of an element type")
    return TensorType(DTYPE_CODES[message.dtype], tuple(message.dims))
