"""Which checks are run on which back ends."""

import pytest

from tests.support.pages import access, advice, everyday, layout, nodes, output, overview, usage


def _each_of(*checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


on_every_back_end = _each_of(
    everyday.where_is_my_service,
    everyday.who_displaced_my_jobs,
    everyday.why_did_my_job_fail,
    output.output_is_shown_as_a_terminal_would_and_downloaded_whole,
    output.an_open_page_follows_attempts_and_never_joins_two_jobs,
    advice.advice_holds_when_it_is_followed,
    overview.a_rollout_shows_how_far_it_is_and_keeps_its_failure,
    access.signing_in_by_form_until_the_token_is_revoked,
    access.a_member_starts_at_their_own_jobs_and_sees_no_others_output,
    nodes.nodes_are_found_by_name_and_label_and_after_back,
    layout.long_names_of_jobs_and_nodes_fit_a_phone,
    layout.a_mistyped_address_gets_a_page,
    # These need samples. As the last, they seldom have to wait for them.
    usage.real_use_colours_the_map_and_is_charted,
    usage.usage_can_be_read_for_any_period_and_team,
)

# No back end has a part in these.
on_one_back_end = _each_of(
    output.long_output_keeps_its_end_and_the_readers_place,
    overview.neither_an_edit_nor_a_frozen_server_misleads,
    nodes.a_selector_filters_as_it_is_typed,
    layout.the_other_pages_fit_a_phone,
)
