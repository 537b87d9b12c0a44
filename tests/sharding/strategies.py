from hypothesis import strategies as st

import keras_dtensor as kd


@st.composite
def layouts(draw, meshes, rank=None):
    """Each mesh axis goes to any one dimension or to none, in any order."""
    mesh = draw(meshes)
    rank = draw(st.integers(0, 3)) if rank is None else rank
    axes = [[] for _ in range(rank + 1)]
    for name in draw(st.permutations(mesh.axis_names)):
        axes[draw(st.integers(0, rank))].append(name)
    return kd.Layout(axes[:rank], mesh)


any_mesh = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(
    lambda sizes: kd.Mesh(dict(zip("abc", sizes, strict=False)))
)
