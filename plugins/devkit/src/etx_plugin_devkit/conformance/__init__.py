"""``etx conformance``: the contract, and then small cases on each recipe."""
