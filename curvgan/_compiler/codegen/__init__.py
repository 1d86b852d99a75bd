"""From a trace to code: one C++ program on a CPU, and elsewhere one function a phase, by Inductor."""
