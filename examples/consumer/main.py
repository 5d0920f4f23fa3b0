import keras
import training

weight = keras.Variable(1.0)
optimizer = training.descend(weight, [2.0, float("nan")])
print(f"weight {float(weight)}, skipped steps {int(optimizer.skipped_steps)}")
assert (float(weight), int(optimizer.skipped_steps)) == (1 - 0.25 * 2, 1)
