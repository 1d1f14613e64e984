"""Copies a GGUF file with changes."""

import gguf


def rewrite(source, target, values=None, tensor=lambda name, data: (name, data, None)):
    """values: keys to set, or to drop if None. tensor: gives a name, data and any block type."""
    reader, values = gguf.GGUFReader(source), values or {}
    name = "general.architecture"
    writer = gguf.GGUFWriter(target, values.get(name) or reader.fields[name].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != name and key not in values:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in values.items():
        if value is not None and key != name:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for stored in reader.tensors:
        floats = gguf.quants.dequantize(stored.data, stored.tensor_type)
        name, data, kind = tensor(stored.name, floats)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
