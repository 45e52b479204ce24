"""Ways to damage a model that leave it parseable, so that the damage reaches the converters."""

import json

from htpforge.paddle.messages import ProgramMessage

NUMBERS = (0, 1, -1, 2, 3, -7, 65536, 2**31 - 1, -(2**31))
VALUES = (
    *NUMBERS,
    2**40,
    2**63 - 1,
    10**30,
    0.5,
    1e30,
    float("nan"),
    True,
    None,
    "",
    "NHWC",
    "\ud800",
    [],
    [0],
    {},
)


def _json_places(node):
    for key, child in enumerate(node) if isinstance(node, list) else node.items():
        yield node, key
        if isinstance(child, list | dict):
            yield from _json_places(child)


def damage_json(data, random):
    """Replace or delete one value, most often a number."""
    document = json.loads(data)
    places = list(_json_places(document))
    numeric = [(parent, key) for parent, key in places if type(parent[key]) in (int, float)]
    parent, key = random.choice(numeric if random.random() < 0.6 else places)
    if random.random() < 0.15:
        del parent[key]
    else:
        parent[key] = random.choice(VALUES)
    return json.dumps(document).encode()


def _message_places(message):
    for field, value in message.ListFields():
        if field.message_type is None:
            yield message, field.name
        else:
            for child in value if hasattr(value, "add") else [value]:
                yield from _message_places(child)


def damage_protobuf(data, random):
    """Change or clear one field. A name becomes another name of the same file."""
    program = ProgramMessage.FromString(data)
    places = list(_message_places(program))
    message, name = random.choice(places)
    old = getattr(message, name)
    repeated = hasattr(old, "append")
    sample = old[0] if repeated else old
    if isinstance(sample, bytes):
        new = random.choice([b"\xff", *(m.variables[0] for m, n in places if n == "variables")])
    else:
        new = type(sample)(random.choice(NUMBERS))
    if random.random() < 0.15:
        message.ClearField(name)
    elif repeated:
        old[random.randrange(len(old))] = new
    else:
        setattr(message, name, new)
    return program.SerializeToString()


def damage_values(graph, data, random):
    return (damage_json if graph.suffix == ".json" else damage_protobuf)(data, random)
