"""The parts of `BatchSamplerTrainer`, one job in each module."""
