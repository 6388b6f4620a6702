"""Performance tools: benchmarks against baselines, an audit of a step's costs, and a profiler."""
