"""From a device's arguments to its backend, and to the component that serves each rank."""

from collections.abc import Mapping

from parallel_device._backends.interface import Backend, BackendOptions, open_backend
from parallel_device._backends.ray.options import Ray
from parallel_device._backends.threads.backend import ThreadBackend
from parallel_device._driver.nested import NestedComponent
from parallel_device._rank.component import Component
from parallel_device._rank.custom import CustomDevice
from parallel_device._rank.custom_component import CustomComponent
from parallel_device._rank.layout import Layout, Nestable
from parallel_device.errors import InvalidArgumentError, UnimplementedError


def start_backend(backend: object, layout: Layout, given: Mapping[int, object]) -> Backend:
    """Start the backend that the user has named. `given` has the listed components, by rank."""
    name = backend if isinstance(backend, str) else None
    if name == "threads":
        return ThreadBackend(layout, _make_components(layout, given))
    if any(isinstance(item, Component) for item in given.values()):
        raise UnimplementedError("An instance of Component can serve a rank only on threads.")
    options = Ray() if name == "ray" else backend
    if not isinstance(options, BackendOptions):
        raise InvalidArgumentError(
            f"Unknown backend {backend!r}: "
            f"expected 'threads', 'ray', a pdev.Ray or a pdev.Simulator."
        )
    if layout.has_gpu and not isinstance(options, Ray):
        raise InvalidArgumentError(
            "A real GPU can serve a rank only on threads or on Ray. Give a simulator a count."
        )
    return open_backend(options, layout, given)


def _make_components(layout: Layout, given: Mapping[int, object]) -> list[Component]:
    # One device may serve several ranks, and is still closed only once.
    shared = {id(item): _component_for(item) for item in [None, *given.values()]}
    return [
        shared[id(given.get(rank))] if place.card is None else _open_gpu(place.card, place.name)
        for rank, place in enumerate(layout.components)
    ]


def _component_for(item: object) -> Component:
    if isinstance(item, Component):
        return item
    if isinstance(item, Nestable):
        return NestedComponent(item.replicate)
    return CustomComponent(item) if isinstance(item, CustomDevice) else Component()


def _open_gpu(card: int, name: str) -> Component:
    from parallel_device._rank.gpu import GpuComponent

    return GpuComponent(card, name)
