"""What half precision would do to a graph, found from samples."""
