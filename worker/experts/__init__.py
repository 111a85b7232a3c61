"""Expert parallelism: whole experts on each rank of a stage, across its replicas."""
