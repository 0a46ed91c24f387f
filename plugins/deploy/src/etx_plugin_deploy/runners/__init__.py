"""The runners: the tools that they need, the C++ program that they share, and talking to it."""
