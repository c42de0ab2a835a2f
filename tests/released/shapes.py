"""Infer the shape of JSON values, and compare later values with it.

A shape is one of:

- a union of type names, such as "string|null". "any" matches every value: the release returned only null there;
- a list that holds the shape of its items, or an empty list if the release returned no item;
- a dict of shapes. The key suffix "?" marks a key that may be absent, and "|null" a list or dict that may be null;
- {"*": shape} for a dict whose keys are data, such as a histogram.
"""

# The keys of these dicts depend on floating-point results or on the progress of background work.
HISTOGRAM_KEYS = ("advantages", "modes")

TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def get_type_names(values):
    return {TYPE_NAMES[type(value)] for value in values}


def infer_shape(values):
    """The narrowest shape that matches all `values`, apart from nulls beside lists or dicts."""
    type_names = get_type_names(values)
    containers = [value for value in values if value is not None]
    if type_names - {"null"} == {"array"}:
        items = [item for array in containers for item in array]
        return [infer_shape(items)] if items else []
    if type_names - {"null"} == {"object"}:
        shape = {}
        for key in dict.fromkeys(key for mapping in containers for key in mapping):
            children = [mapping[key] for mapping in containers if key in mapping]
            child_shape = infer_shape(children)
            if key in HISTOGRAM_KEYS and child_shape:
                child_shape = {"*": infer_shape([count for child in children for count in child.values()])}
            optional = "?" if len(children) < len(containers) else ""
            nullable = "|null" if None in children and not isinstance(child_shape, str) else ""
            shape[f"{key}{optional}{nullable}"] = child_shape
        return shape
    if type_names == {"null"}:
        return "any"
    if "number" in type_names:
        type_names.discard("integer")
    return "|".join(sorted(type_names, key=lambda name: (name == "null", name)))


def find_differences(shape, values, path="$", *, nullable=False):
    """Yield a message for each key or type of `shape` that `values` lack, and each type that `shape` excludes.

    Additional keys are accepted, and so is an integer in place of a number.
    """
    if shape == "any":
        return
    expected = set(shape.split("|")) if isinstance(shape, str) else get_type_names([shape])
    if nullable:
        expected.add("null")
    actual = get_type_names(values)
    if "number" in expected and "integer" in actual:
        actual = actual - {"integer"} | {"number"}
    if not expected - {"null"} <= actual <= expected:
        yield f"{path}: expected {'|'.join(sorted(expected))}, got {'|'.join(sorted(actual)) or 'no value'}"
        return
    containers = [value for value in values if value is not None]
    if isinstance(shape, list) and shape:
        yield from find_differences(shape[0], [item for array in containers for item in array], f"{path}[]")
    elif isinstance(shape, dict) and "*" in shape:
        children = [child for mapping in containers for child in mapping.values()]
        yield from find_differences(shape["*"], children, f"{path}.*")
    elif isinstance(shape, dict):
        for annotated_key, child_shape in shape.items():
            key = annotated_key.removesuffix("|null").removesuffix("?")
            children = [mapping[key] for mapping in containers if key in mapping]
            optional = annotated_key.startswith(f"{key}?")
            if not children or (len(children) < len(containers) and not optional):
                yield f"{path}.{key}: missing"
            else:
                child_nullable = annotated_key.endswith("|null")
                yield from find_differences(child_shape, children, f"{path}.{key}", nullable=child_nullable)
