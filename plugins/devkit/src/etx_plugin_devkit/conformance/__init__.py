"""``etx conformance`` checks a plugin against the contract, and then exports small cases with each recipe."""
