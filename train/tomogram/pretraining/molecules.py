"""The molecules of each training scene: one dominant large particle, and a mixture of smaller ones."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from numpy.random import Generator

from jvs.runtime.errors import JvsError
from jvs.train.tomogram.simulator.library import ATOM_VOLUME, Molecule, read_named_molecules, sort_by_volume
from jvs.train.tomogram.simulator.random_complexes import create_complex

_RIBOSOME_PROBABILITY, _LARGE_COMPLEX_PROBABILITY = 0.45, 0.11
"""For a scene's dominant particle, which is otherwise a random complex. The network needs a dense particle of a
ribosome's size to be common, and benefits from variety in the rest."""
_MAX_PROTEIN_ATOMS, _MIN_LARGE_COMPLEX_ATOMS = 100e3, 55e3
_DOMINANT_ATOM_RANGE, _MINOR_ATOM_RANGE = (80e3, 380e3), (15e3, 120e3)
"""The heavy atom counts of random complexes."""
_MINOR_COMPLEX_COUNT = 24


@dataclass(frozen=True)
class MoleculeSet:
    """Both lists are sorted by descending volume."""

    molecules: Sequence[Molecule]
    ribosomes: Sequence[Molecule] = ()
    """If empty, the largest molecule is used."""

    @classmethod
    def read_files(cls, paths: Sequence[Path], excluded: Collection[str], ribosome_names: Collection[str]) -> Self:
        """Read .npz files of molecules, without those named in `excluded`."""
        named = {name: molecule for path in paths for name, molecule in read_named_molecules(path).items()}
        if unknown := {*excluded, *ribosome_names} - named.keys():
            raise JvsError(f"--molecules has no molecule named {', '.join(sorted(unknown))}")
        named = {name: molecule for name, molecule in named.items() if name not in excluded}
        if not named:
            raise JvsError("--without leaves no molecules")
        return cls(sort_by_volume(named.values()), sort_by_volume(named[n] for n in named if n in ribosome_names))

    def generate_libraries(self, rng: Generator) -> Iterator[list[Molecule]]:
        """Yield one scene's molecules at a time, with the dominant particle first."""
        molecules, ribosomes = self.molecules, self.ribosomes or self.molecules[:1]
        proteins = [each for each in molecules if each.volume < ATOM_VOLUME * _MAX_PROTEIN_ATOMS] or molecules[-1:]
        large = [each for each in molecules if each.volume > ATOM_VOLUME * _MIN_LARGE_COMPLEX_ATOMS] or molecules[:1]
        minor_complexes: deque[Molecule] = deque(maxlen=_MINOR_COMPLEX_COUNT)
        while True:
            minor_complexes.append(create_complex(proteins, _draw_log_uniform(_MINOR_ATOM_RANGE, rng), rng))
            choice = rng.random()
            if choice < _RIBOSOME_PROBABILITY:
                dominant = ribosomes[int(rng.integers(len(ribosomes)))]
            elif choice < _RIBOSOME_PROBABILITY + _LARGE_COMPLEX_PROBABILITY:
                dominant = large[int(rng.integers(len(large)))]
            else:
                dominant = create_complex(proteins, _draw_log_uniform(_DOMINANT_ATOM_RANGE, rng), rng)
            yield [dominant, *sort_by_volume([*proteins, *minor_complexes])]


def _draw_log_uniform(limits: tuple[float, float], rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(limits[0]), math.log(limits[1])))
