"""The crop and the colour programs in C++, for the views that the host makes."""
