"""Random JSON schemas, of the kinds that programs send."""

FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = ["^[A-Z]{2}-[0-9]{1,4}$", "^(north|south)_[a-z]{0,3}$", r"^\d{3}$", "^é+ü?$"]
NAMES = ["id", "name", "a b", "größe", 'say "x"', "items", "type", "$x", "名"]
# What the docs list as unsupported.
UNSUPPORTED = [
    {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
    {"type": "array", "contains": {"type": "null"}},
    {"not": {"type": "string"}},
    {"if": {"type": "null"}, "then": {"type": "null"}},
    {"type": "object", "propertyNames": {"maxLength": 2}},
    {"type": "object", "dependentRequired": {"a": ["b"]}},
]


def random_schema(random):
    definitions = {}
    for name in ("first", "second"):
        definitions[name] = _schema(random, 1, list(definitions))
    children = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    definitions["tree"] = {"type": "object", "properties": {"children": children}, "additionalProperties": False}
    return _object(random, 3, list(definitions)) | {"$defs": definitions}


def _schema(random, depth, definitions):
    if random.random() < 0.008:
        return random.choice(UNSUPPORTED)
    leaves = [_string, _number, _listed, *[_reference] * bool(definitions)]
    return random.choice(leaves + [_object, _array, _union] * (depth > 0))(random, depth - 1, definitions)


def _object(random, depth, definitions):
    names = random.sample(NAMES, random.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: _schema(random, depth, definitions) for name in names},
        "required": [name for name in names if random.random() < 0.8],
        "additionalProperties": random.choice([False, False, False, {"type": "boolean"}]),
        "description": "Anything.",
    }


def _array(random, depth, definitions):
    least = random.randint(0, 2)
    schema = {"type": "array", "items": _schema(random, depth, definitions), "minItems": least, "maxItems": least + 1}
    return schema | ({"prefixItems": [_listed(random)]} if random.random() < 0.2 else {})


def _union(random, depth, definitions):
    return random.choice(
        [
            {"anyOf": [_schema(random, depth, definitions), {"type": "null"}]},
            {"oneOf": [_string(random), _number(random)]},
            {"allOf": [{"type": "integer", "minimum": -3}, {"maximum": 40}]},
            {"type": ["boolean", "null"]},
        ]
    )


def _string(random, *_):
    least = random.randint(0, 3)
    bounds = {"minLength": least, "maxLength": least + random.randint(0, 4)}
    return {"type": "string"} | random.choice(
        [{}, bounds, {"pattern": random.choice(PATTERNS)}, *[{"format": random.choice(FORMATS)}] * 2]
    )


def _number(random, *_):
    low = random.randint(-200, 200)
    bounds = {
        random.choice(["minimum", "exclusiveMinimum"]): low,
        random.choice(["maximum", "exclusiveMaximum"]): low + random.randint(8, 900),
    }
    return random.choice(
        [{"type": "integer"} | bounds, {"type": "integer", "multipleOf": 7} | bounds, {"type": "number"} | bounds]
    )


def _listed(random, *_):
    values = random.sample(["red", "green", "a\nb", "ß", 1, 2.5, True, None, [1], {"k": "v"}], 3)
    return random.choice([{"enum": values}, {"const": values[0]}])


def _reference(random, depth, definitions):
    return {"$ref": f"#/$defs/{random.choice(definitions)}"}
