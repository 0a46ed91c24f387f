"""The cache verifies the graph of a model that generates again, up to the end of its context."""


def test_a_second_export_is_a_hit(tiny, cli, monkeypatch):
    flags = ("-M", "task=text-generation", "-M", "context=16", "-r", "xnnpack/fp32", "-o", "a.pte", "--json")
    name = tiny("llama", num_hidden_layers=1).name
    assert not cli("export", name, *flags).json["cached"]
    monkeypatch.setenv("UNRELATED", "1")  # The hub lists the variables that it reads, and this is none of them.
    assert cli("export", name, *flags).json["cached"]
