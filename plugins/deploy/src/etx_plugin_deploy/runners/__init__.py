"""The runners share one C++ program. This package finds the tools for it, builds it and talks to it."""
