"""The XML that describes a compiled partition. The runtime builds its kernels from that, as it loads the program."""

from __future__ import annotations

import math
from typing import Any
from xml.etree import ElementTree

from etx_plugin_openvino import _compat

_INTEGERS = ("i8", "u8")
_REPLACED = ("fused_names", _compat.KEEP_PRECISION["name"])


def read(xml: bytes) -> ElementTree.Element:
    return ElementTree.fromstring(xml)


def integer_weights_of_model(model: Any) -> int:
    """Elements of its 8-bit constants, before it is compiled."""
    constants = (node.output(0) for node in model.get_ops() if node.get_type_name() == "Constant")
    return sum(math.prod(item.shape) for item in constants if item.element_type.get_type_name() in _INTEGERS)


def integer_weights(network: ElementTree.Element) -> int:
    """The same, as they are stored."""
    constants = network.iterfind(".//layer[@type='Const']/data")
    return sum(int(data.attrib["size"]) for data in constants if data.attrib["element_type"] in _INTEGERS)


def finished(network: ElementTree.Element) -> bytes:
    """With names that are the same in each export, and with every layer held to its precision.

    OpenVINO's names count the nodes that the process has made. It keeps no setting in a compiled model, and on a
    processor that has bfloat16 would compute in that.
    """
    network.set("name", "partition")
    for index, layer in enumerate(network.iter("layer")):
        layer.set("name", f"layer{index}")
        layer.attrib.pop("output_names", None)
        for port in layer.iterfind("output/port"):
            port.attrib.pop("names", None)
        if (attributes := layer.find("rt_info")) is None:
            attributes = ElementTree.SubElement(layer, "rt_info")
        attributes[:] = [item for item in attributes if item.get("name") not in _REPLACED]
        ElementTree.SubElement(attributes, "attribute", _compat.KEEP_PRECISION)
    for element in network.iter():
        element.tail, element.text = None, (element.text or "").strip()
    return ElementTree.tostring(network)
