"""McDiffuSE's Algorithms 1 to 5 as they are written: no cache, no batch, and a new tree for each decision.

It shares no code with the search that it checks. An environment has `actions(state)`, a mapping of each
open slot to its reward and the state after it.
"""

import math
from dataclasses import dataclass, field

import torch


@dataclass
class Node:
    state: tuple
    parent: "Node | None" = None
    reward: float = 0.0  # R, P, N and W belong to the edge from the parent
    prior: float = 0.0
    visits: int = 0
    total: float = 0.0
    visits_below: int = 0  # N of the state itself
    children: dict = field(default_factory=dict)

    @property
    def q(self):
        return self.total / self.visits if self.visits else 0.0


@dataclass
class Search:
    environment: object
    rng: object
    c: float
    tau: float = 0.5
    mix: float = 0.3

    def rollout_policy(self, rewards):
        weights = [math.exp(reward / self.tau) for reward in rewards]
        return [weight / sum(weights) for weight in weights]

    def rollout(self, state):
        """Algorithm 1."""
        steps, gain = 0, 0.0
        while actions := list(self.environment.actions(state).values()):
            ((reward, state),) = self.rng.choices(actions, self.rollout_policy([r for r, _ in actions]))
            gain += reward
            steps += 1
        return gain / steps if steps else 0.0

    def grow(self, state, simulations):
        """Algorithm 2, up to its last line."""
        root = Node(state)
        for _ in range(simulations):
            leaf = self.select(root)
            self.expand(leaf)
            evaluated = self.select_child(leaf) if leaf.children else leaf
            value = self.mix * evaluated.reward + (1 - self.mix) * self.rollout(evaluated.state)
            self.backpropagate(evaluated, value)
        return root

    def puct(self, node):
        return {
            action: child.q + self.c * child.prior * math.sqrt(node.visits_below + 1) / (1 + child.visits)
            for action, child in node.children.items()
        }

    def select_child(self, node):
        return node.children[best(node, self.puct(node))]

    def select(self, node):
        """Algorithm 3."""
        while node.children:
            node = self.select_child(node)
        return node

    def expand(self, node):
        """Algorithm 4."""
        actions = self.environment.actions(node.state)
        total = sum(reward for reward, _ in actions.values())
        for action, (reward, state) in actions.items():
            node.children[action] = Node(state, node, reward, reward / total)

    def backpropagate(self, node, value):
        """Algorithm 5."""
        while node.parent:
            node.visits += 1
            node.total += value
            node.parent.visits_below += 1
            node = node.parent

    def play(self, state, simulations):
        """The last state, and each decision's choice and visit counts. A forced move is not searched."""
        decisions = []
        while actions := self.environment.actions(state):
            visits = {}
            if len(actions) > 1:
                root = self.grow(state, simulations)
                visits = {action: child.visits for action, child in root.children.items()}
            choice = best(root, visits) if visits else next(iter(actions))
            decisions.append((choice, visits))
            state = actions[choice][1]
        return state, decisions


def best(node, scores):
    """Ties go to the higher prior, then the earlier slot."""
    return max(scores, key=lambda action: (scores[action], node.children[action].prior, -action))


@dataclass
class Table:
    """The environment of the paper's appendices, where a slot's reward never changes."""

    rewards: dict

    def actions(self, state):
        return {slot: (reward, (*state, slot)) for slot, reward in self.rewards.items() if slot not in state}


@dataclass
class Slots:
    """One block of a model's answer, by one whole forward pass per token.

    A state is the (place, token) pairs in the order of writing, earlier blocks and given text included.
    """

    model: object
    prompt: list
    width: int
    slots: dict  # number to places

    def end(self, state):
        return min((place for place, token in state if token in self.model.stop_ids), default=self.width)

    def actions(self, state):
        opened = {n: s for n, s in self.slots.items() if s[0] not in dict(state) and s[0] < self.end(state)}
        masks = [place for places in opened.values() for place in places]
        actions = {}
        for slot, places in opened.items():
            own, probabilities = (), []
            for place in places:
                probability, token = self.predict(state, own, place, masks)
                own, probabilities = (*own, (place, token)), [*probabilities, probability]
                if token in self.model.stop_ids:
                    break
            actions[slot] = sum(probabilities) / len(own), state + own
        with_text = {n: a for n, a in actions.items() if a[1][len(state)][1] not in self.model.stop_ids}
        return with_text or dict(list(actions.items())[:1])

    def predict(self, state, own, place, masks):
        model, start = self.model, len(self.prompt)
        if model.card.attention == "full":
            cells = dict.fromkeys(range(self.end(state), self.width), model.eos_id) | dict(state + own)
            answer = [cells.get(p, model.mask_id) for p in range(self.width)]
            logits = model.logits([self.prompt + answer])[0, start + place]
        else:
            cells = [*state, *(own or [(p, model.mask_id) for p in masks])]
            positions = [*range(start), *(start + p for p, _ in cells)]
            logits = model.logits([self.prompt + [token for _, token in cells]], position_ids=[positions])[0]
            logits = logits[-1 if own else positions.index(start + place)]
        probability, token = logits.index_fill(0, torch.tensor(model.mask_id), -math.inf).softmax(0).max(0)
        return probability.item(), token.item()
