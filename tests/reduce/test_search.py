"""What holds of the search and its edits for any program."""

import ast
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from repros.reduce import edits, search
from repros.reduce.program import Code, Program, Ref, Statement, Variable
from repros.reduce.script import script

any_time = settings(deadline=None, max_examples=60, derandomize=True, database=None)
CALLS = {"tanh": 1, "t": 1, "add": 2, "mul": 2, "add_": 2}


@st.composite
def programs(draw):
    """Of square tensors, in regions of their own. Some statements are marked, and the last is a backward."""
    size, statements, within = draw(st.integers(3, 9)), [], ()
    variables = {Ref(each): Variable((size, size), requires_grad=True) for each in range(2)}
    for number in range(0, 2 * draw(st.integers(1, 12)), 2):
        if (form := draw(st.sampled_from(["stay", "stay", "leave", "with", "checkpoint"]))) == "leave":
            within = within[:-1]
        elif form != "stay":
            opening = ("torch.enable_grad", (), {}) if form == "with" else ("", (), {"use_reentrant": False})
            statements.append(Statement(number, form, *opening, within=within))
            within += (number,)
        name, mark = draw(st.sampled_from(list(CALLS))), "marked" * (draw(st.integers(0, 4)) == 0)
        args = tuple(draw(st.sampled_from(list(variables))) for _ in range(CALLS[name]))
        call = Statement(number + 1, "method", name, args, within=within, mark=mark)
        if name.endswith("_"):
            statements.append(replace(call, writes=args[:1]))
        else:
            variables[made := Ref(len(variables))] = replace(variables[Ref(0)], name="out")
            statements.append(replace(call, outputs=(made,), base=args[0] if name == "t" else None))
    return Program((*statements, Statement(99, "backward", args=(max(variables),))), variables)


def assert_well_formed(program, original):
    assert [each.number for each in program.marked] == [each.number for each in original.marked]
    defined = set(program.leaves)
    for each in program:
        assert defined.issuperset(each.inputs)
        assert all(number in program.by_number for number in each.within)
        defined.update(each.results)
    assert defined <= program.variables.keys()
    ast.parse(script(program))


@any_time
@given(programs(), st.data())
def test_any_statements_can_be_dropped(program, data):
    dropped = data.draw(st.sets(st.sampled_from([each.number for each in program if not each.mark])))
    assert_well_formed(smaller := edits.without(program, dropped), program)
    assert not dropped & smaller.by_number.keys()
    assert edits.pruned(smaller) == smaller


@any_time
@given(programs())
def test_each_edit_costs_less(program):
    for each in edits.simpler(program := edits.pruned(program)):
        assert_well_formed(each, program)
        assert edits.cost(each) < edits.cost(program)


@any_time
@given(programs(), st.data())
def test_the_search_keeps_what_must_hold_and_ends_where_no_edit_helps(program, data):
    program = edits.pruned(program)
    calls = [each.number for each in program.of_form("method")]
    needed = data.draw(st.sets(st.sampled_from(calls), max_size=3)) if calls else set()

    def shows(candidate):
        return needed <= candidate.by_number.keys()

    found = [program, *search.shrinking(program, shows)]
    assert all(map(shows, found))
    assert list(map(edits.cost, found)) == sorted(set(map(edits.cost, found)), reverse=True)
    assert not any(map(shows, edits.simpler(last := found[-1])))
    assert not any(shows(edits.without(last, {each.number})) for each in last if not each.mark)
    assert all(last.variables[each].shape == (2, 2) for each in last.leaves)


@any_time
@given(programs())
def test_surroundings_grow_from_the_seeds_to_all_that_leads_to_them(program):
    seeds = [*program.marked, program.statements[-1]]
    parts = list(search.surroundings(program, seeds))
    for each in parts:
        assert_well_formed(each, program)
    assert program.ancestors(*seeds) - {99} <= parts[-1].by_number.keys()


@any_time
@given(programs())
def test_a_script_computes_what_its_program_does(program):
    program = program.with_statements(program.statements[:-1])
    fills = {
        ref: replace(program.variables[ref], fill=(ref.number + 0.5,), requires_grad=False) for ref in program.leaves
    }
    values = {ref: torch.full(each.shape, each.fill[0]) for ref, each in fills.items()}
    for each in program.of_form("method"):
        result = getattr(torch.Tensor, each.function)(*map(values.get, each.args))
        values |= dict.fromkeys(each.results, result)
    exec(script(program.with_variables(fills).with_code("observed = {0}", list(values))), names := {})
    assert all(map(torch.equal, names["observed"], values.values()))
    assert len(names["observed"]) == len(values)


def test_trials_do_not_grow_with_the_depth_of_a_model():
    def trials(depth):
        calls = [Statement(at, "method", "tanh", (Ref(at),), outputs=(Ref(at + 1),)) for at in range(depth)]
        calls[depth // 2] = replace(calls[depth // 2], mark="marked")
        end, tried = Statement(depth, "backward", args=(Ref(depth),)), []
        program = Program((*calls, end), {Ref(at): Variable((8, 8), requires_grad=True) for at in range(depth + 1)})
        start = next(search.surroundings(program, [*program.marked, end]))
        *_, last = search.shrinking(start, lambda each: tried.append(each) or each.of_form("backward"))
        assert len(last.statements) == 2
        return len(tried)

    assert trials(50) == trials(5000)


def test_a_job_on_cuda_gets_a_script_for_cuda():
    variables = {
        Ref(0): Variable((2,), "float16", True, "cuda", "weight"),
        Ref(1): Variable((2,), "int64", device="cuda"),
    }
    block = Statement(0, "with", "torch.autocast", ("cuda",), {"dtype": Code("torch.float16")})
    call = Statement(1, "method", "__getitem__", (Ref(0), Ref(1)), within=(0,), mark="raises")
    assert script(Program((block, call), variables)).splitlines()[-5:] == [
        'weight = torch.randn(2, dtype=torch.float16, device="cuda", requires_grad=True)',
        'index = torch.zeros(2, dtype=torch.int64, device="cuda")',
        "",
        'with torch.autocast("cuda", dtype=torch.float16):',
        "    weight[index]  # raises",
    ]


@any_time
@given(st.floats(-1e30, 1e30).filter(lambda each: abs(each) > 1e-6))
def test_a_value_that_is_needed_stays_on_its_side_of_0(value):
    call = Statement(0, "method", "log", (Ref(0),), mark="marked")
    program = Program((call,), {Ref(0): Variable((2,), extremes=(value, value))})
    for each in search.fillings(program):
        for found in (each, *edits.simpler(each)):
            assert all(fill * value > 0 for fill in found.variables[Ref(0)].fill)
