"""Loops with several losses, or with a state that is carried over."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.explainer.advice.rows import X, advised, descend, flat, gradient, learn, linear
from tests.explainer.marks import Descent


def gan():
    maker, critic = linear(), nn.Sequential(linear(), nn.Tanh(), linear(3, 1))
    return maker, critic, Descent(maker.parameters()), Descent(critic.parameters())


def critic_loss(critic, fake):
    return F.softplus(-critic(X + 4)).mean() + F.softplus(critic(fake)).mean()


def gan_reference():
    maker, critic, _, _ = gan()
    for _ in range(3):
        descend(critic_loss(critic, maker(X)), critic)
        descend(F.softplus(-critic(maker(X))).mean(), maker)
    return flat(maker, critic)


@advised(
    "overwritten",
    again="Run the forward again after the step",
    cleared="call this optimizer's zero_grad after that backward",
    harmful={"step_last": "Move the step after the backward only if it is to learn from that loss too"},
)
def dcgan(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        if how != "cleared":
            for_critic.zero_grad()
        critic_loss(critic, (fake := maker(X)).detach()).backward()
        score = critic(fake)
        if how != "step_last":
            for_critic.step()
        learn(for_maker, F.softplus(-(critic(fake) if how in ("again", "cleared") else score)).mean())
        if how == "step_last":
            for_critic.step()
        if how == "cleared":
            for_critic.zero_grad()
    return flat(maker, critic)


@advised(
    "overwritten",
    again="run it again after the change",
    harmful={"change_last": "Move the change after backward only if it does not use .grad"},
)
def dcgan_updated_by_hand(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, _ = gan()

    @torch.no_grad()
    def change():
        for each in critic.parameters():
            each -= 0.01 * each.grad

    for _ in range(3):
        critic.zero_grad()
        critic_loss(critic, (fake := maker(X)).detach()).backward()
        score = critic(fake)
        if how != "change_last":
            change()
        learn(for_maker, F.softplus(-(critic(fake) if how == "again" else score)).mean())
        if how == "change_last":
            change()
    return flat(maker, critic)


@advised(
    "graph-reused",
    detach="give that one the tensor detached",
    harmful={"retain": "retain_graph=True is right only if", "anew": "If both losses are to train what made"},
)
def gan_that_shares_its_fakes(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        for_maker.zero_grad()
        fake = maker(X)
        learn(for_critic, critic_loss(critic, fake.detach() if how == "detach" else fake), retain_graph=how == "retain")
        F.softplus(-critic(maker(X) if how == "anew" else fake)).mean().backward()
        for_maker.step()
    return flat(maker, critic)


def gan_with_a_cut(cut, how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        for_maker.zero_grad()
        learn(for_critic, critic_loss(critic, maker(X) if how == "both" else cut(maker)))
        F.softplus(-critic(cut(maker) if how == "fault" else maker(X))).mean().backward()
        for_maker.step()
    return flat(maker, critic)


FOR_BOTH = {"both": "For the loss that is to train the parameters behind this cut, and for no other"}


@advised("no-gradient", whole="use the tensor itself, not a detached one", harmful=FOR_BOTH)
def gan_on_detached_fakes(how):
    return gan_with_a_cut(lambda maker: maker(X).detach(), how)


@advised("no-gradient", whole="run this part with gradients on", harmful=FOR_BOTH)
def gan_on_fakes_from_no_grad(how):
    return gan_with_a_cut(torch.no_grad()(lambda maker: maker(X)), how)


@advised("no-gradient", freeze="as a teacher's are, call requires_grad_(False) on them", harmful=FOR_BOTH)
def teacher_in_the_optimizer(how):
    student, teacher = linear(), linear().requires_grad_(how != "freeze")
    optimizer = Descent([*student.parameters(), *teacher.parameters()])
    for _ in range(3):
        with torch.set_grad_enabled(how == "both"):
            target = teacher(X)
        loss = F.mse_loss(student(X), target)
        descend(loss, student) if how == "reference" else learn(optimizer, loss)
    return flat(student, teacher)


@advised(
    "not-optimized",
    ahead="Move zero_grad to just ahead of the first backward that this step is to learn from",
    harmful={"after": ""},
)
def gan_that_clears_too_late(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        if how == "ahead":
            for_critic.zero_grad()
        critic_loss(critic, maker(X).detach()).backward()
        if how == "fault":
            for_critic.zero_grad()
        for_critic.step()
        if how == "after":
            for_critic.zero_grad()
        learn(for_maker, F.softplus(-critic(maker(X))).mean())
    return flat(maker, critic)


@advised(
    "not-optimized",
    next="If they are to train, call optimizer.step() right after the last backward that it is to learn from",
    harmful={"last": ""},
)
def gan_with_one_step_missing(how):
    if how == "reference":
        return gan_reference()
    maker, critic, for_maker, for_critic = gan()
    for _ in range(3):
        for_critic.zero_grad()
        critic_loss(critic, maker(X).detach()).backward()
        if how == "next":
            for_critic.step()
        learn(for_maker, F.softplus(-critic(maker(X))).mean())
        if how == "last":
            for_critic.step()
    return flat(maker, critic)


def actor_and_critic(how):
    trunk, actor, critic = modules = nn.ModuleList([nn.Sequential(linear(), linear(), nn.Tanh()), linear(), linear()])
    optimizer = Descent(modules.parameters())
    for _ in range(3):
        features = trunk(X)
        first, second = actor(features).square().mean(), critic(trunk(X) if how == "anew" else features).exp().mean()
        if how == "reference":
            descend(first + second, modules)
            continue
        optimizer.zero_grad()
        if how != "add":
            first.backward(retain_graph=how in ("retain", "step_early", "step_last"))
        if how == "step_early":
            optimizer.step()
        (first + second if how == "add" else second).backward()
        optimizer.step()
    return flat(modules)


advised(
    "graph-reused",
    anew="make it anew for each backward",
    add="if one step is to learn from both, add them up and call backward once",
    retain="retain_graph=True is right only if both passes are meant to go through it",
)(actor_and_critic)


@advised("overwritten", step_last="Move the step after the backward only if it is to learn from that loss too")
def actor_and_critic_with_an_early_step(how):
    return actor_and_critic("step_early" if how == "fault" else how)


def windows(how, retain=False):
    cell, state = nn.GRUCell(3, 3, dtype=torch.float64), torch.zeros_like(X)
    optimizer = Descent(cell.parameters())
    for _ in range(3):
        if how == "reference":
            values = cell(X, state).tolist()
            descend(cell(X, state).square().mean(), cell)
            state = X.new_tensor(values)
        else:
            state = cell(X, state.detach() if how == "detach" else state)
            learn(optimizer, state.square().mean(), retain_graph=retain or how == "retain")
    return flat(cell)


advised(
    "graph-reused",
    detach="To stop the gradient at the state that is carried over, detach it",
    harmful={"retain": "Otherwise it hides the error"},
)(windows)


@advised("overwritten", detach="Detach the state that is carried over from the last step")
def windows_with_the_graph_retained(how):
    return windows(how, retain=True)


ALONE = "If it is a running total of losses, call backward on the new loss alone"


@advised("graph-reused", alone=ALONE)
def running_loss(how, retain=False):
    layer, total = nn.Sequential(linear(), linear()), X.new_zeros(())
    optimizer = Descent(layer.parameters())
    for x in X:
        loss = layer(x).square().mean()
        total = total + loss
        if how == "reference":
            descend(loss, layer)
        else:
            learn(optimizer, loss if how == "alone" else total, retain_graph=retain)
    return flat(layer)


@advised("overwritten", alone=ALONE)
def running_loss_with_the_graph_retained(how):
    return running_loss(how, retain=True)


@advised("overwritten", again="If it is neither, run its forward again after the step")
def features_from_before_the_step(how):
    trunk = nn.Sequential(linear(), nn.Tanh(), linear())
    optimizer, features = Descent(trunk.parameters()), trunk(X)
    step = partial(learn, optimizer, retain_graph=True) if how != "reference" else lambda loss: descend(loss, trunk)
    step(features.exp().mean())
    step(F.mse_loss(features if how == "fault" else trunk(X), trunk(-X)))
    return flat(trunk)


@advised(
    "graph-reused",
    add="If one step is to learn from both losses, add them up and call backward once",
    harmful={"detach": "To stop the gradient at the state"},
)
@gradient
def a_backward_for_each_token(layer, how):
    state, total = X, 0
    for _ in range(3):
        state = layer(state.detach() if how == "detach" else state).tanh()
        total = total + state.sum()
        if how == "fault":
            state.sum().backward()
    return total
