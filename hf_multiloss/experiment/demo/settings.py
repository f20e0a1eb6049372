"""The size of the demo, and its flags."""

DEMO_SCENES = {"train": 2000, "validation": 100, "test": 100}
# The demo's model is tiny and starts from nothing.
DEMO_TRAINING = {
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 32,
    "logging_steps": 100,
}
DEMO_FOLDER = "_scenes"
