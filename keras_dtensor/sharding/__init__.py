"""Values that say where arrays live. Nothing here imports a framework."""

from .errors import EngineError, LayoutError
from .layout import Axes, Layout
from .layout_map import LayoutMap
from .mesh import Mesh
from .plan import Plan
from .records import Placement

__all__ = ["Axes", "EngineError", "Layout", "LayoutError", "LayoutMap", "Mesh", "Placement", "Plan"]
