"""Trains N2V on in.mrc for argv[1] minutes, and prints the prediction time. peers.py runs it with CAREAMICS_PYTHON."""

import sys
import time
from pathlib import Path

import mrcfile
import numpy as np
from careamics import CAREamist
from careamics.config import create_advanced_n2v_config

volume = mrcfile.read("in.mrc")
config = create_advanced_n2v_config(
    experiment_name="n2v",
    data_type="array",
    axes="ZYX",
    patch_size=(16, 32, 32),
    batch_size=2,
    num_epochs=10_000,
    num_steps=50,
    num_workers=0,
    trainer_params={"max_time": {"seconds": round(60 * float(sys.argv[1]))}},
    seed=1,
)
careamist = CAREamist(config, enable_progress_bar=False)
careamist.train(train_data=volume)
start_time = time.perf_counter()
result = careamist.predict(volume, tile_size=(32, 128, 128), tile_overlap=(8, 48, 48))[0]
seconds = time.perf_counter() - start_time
Path("out").mkdir()
mrcfile.write("out/in.mrc", np.squeeze(result).astype(np.float32))
print(seconds)
