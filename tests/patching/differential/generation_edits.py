"""Edits of the cache and of the logits processors."""

import transformers
from transformers import DynamicCache, DynamicLayer

from .scene import bending, bent, edit


class BendingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, bent(values), *args, **kwargs)


class BendingLayer(DynamicLayer):
    def update(self, *args, **kwargs):
        return bent(super().update(*args, **kwargs))


def _with_layers(scene, change):
    def make(config):
        cache = DynamicCache(config=config)
        for layer in (layer for layer in cache.layers if type(layer) is DynamicLayer):
            change(layer)
        return cache

    scene.make_cache = make


@edit("keys cache")
def cache_subclass(scene):
    scene.make_cache = lambda config: BendingCache(config=config)


@edit("keys cache")
def cache_layer_subclass(scene):
    _with_layers(scene, lambda layer: setattr(layer, "__class__", BendingLayer))


@edit("keys cache")
def update_on_a_cache_layer(scene):
    _with_layers(scene, lambda layer: setattr(layer, "update", bending(layer.update)))


@edit("keys cache", "neutral")
def static_cache(scene):
    scene.make_cache = lambda config: transformers.StaticCache(config=config, max_cache_len=24)


@edit("keys cache")
def update_of_a_cache_class(scene):
    cls = scene.choose([transformers.Cache, DynamicCache, DynamicLayer])
    scene.replace(cls, "update", bending(cls.update, scene.flip()))


@edit("keys cache")
def hook_on_the_cache(scene):
    def hook(module, args, kwargs, out):
        cache = next(x for x in kwargs.values() if isinstance(x, transformers.Cache))
        for layer in cache.layers:
            if (values := getattr(layer, "values", None)) is not None:
                scene.watch(values) if keeps else values.mul_(0.9)

    keeps = scene.flip()
    scene.part("layer", "attention").register_forward_hook(hook, with_kwargs=True)


class Hotter(transformers.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return super().__call__(input_ids, scores) * 0.5


@edit("decoder generate")
def logits_processor(scene):
    def keep(input_ids, scores):
        scene.watch(scores)
        return scores

    options = Hotter(0.9), transformers.TopKLogitsWarper(30, filter_value=-9.0), keep
    options += transformers.TopPLogitsWarper(0.9, min_tokens_to_keep=20), Hotter(1.2)
    chosen = scene.random.sample(options, 2)
    scene.generation["logits_processor"] = transformers.LogitsProcessorList(chosen)


@edit("decoder generate")
def generation_setting(scene):
    options = {"repetition_penalty": 1.5, "min_p": 0.2, "typical_p": 0.6, "no_repeat_ngram_size": 1}
    scene.generation.update(scene.random.sample(sorted(options.items()), 2))


@edit("decoder generate")
def call_of_a_warper(scene):
    cls = getattr(transformers, f"{scene.choose(['Temperature', 'TopK', 'TopP'])}LogitsWarper")
    scene.replace(cls, "__call__", bending(cls.__call__, wraps=True))
