"""Runs a jitted function, and prints the kernels that JAX's own profiler saw as JSON."""

import collections
import glob
import json
import tempfile

import jax
import jax.numpy as jnp

jax.devices()
with tempfile.TemporaryDirectory() as folder:
    with jax.profiler.trace(folder):
        step = jax.jit(lambda x: jnp.tanh(x * 2 + 1) / jnp.sum(jnp.exp(x), axis=1, keepdims=True))
        values = jnp.ones((256, 256))
        for _ in range(7):
            values = step(values)
        values.block_until_ready()
    data = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)[0])
    lines = [line for plane in data.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    names = [event.name for line in lines for event in line.events]
print(json.dumps(collections.Counter(name for name in names if not name.startswith(("Memcpy", "Memset")))))
