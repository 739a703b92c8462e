"""The same programs on Petastorm itself and on gpuload.petastorm."""
