"""The solvers inside other libraries' sampling loops: diffusers, k-diffusion and ComfyUI."""
