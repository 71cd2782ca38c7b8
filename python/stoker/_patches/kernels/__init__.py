"""Patches that send the C++ builds of Inductor and of extensions through `stoker-c++`."""
