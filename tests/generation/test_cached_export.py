"""The cache verifies the graph of a model that generates again, up to the end of its context."""


def test_a_second_export_is_a_hit(tiny, cli):
    flags = ("-M", "task=text-generation", "-M", "context=16", "-r", "xnnpack/fp32", "-o", "a.pte", "--json")
    name = tiny("llama").name
    assert [cli("export", name, *flags).json["cached"] for _ in range(2)] == [False, True]
