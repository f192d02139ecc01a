"""The checks for every back end. Those that need samples come last, so that they seldom have to wait for them."""

import pytest

from tests.support.pages import access, advice, everyday, layout, nodes, output, overview, usage

every_check = pytest.mark.parametrize(
    "check",
    [
        everyday.where_is_my_service,
        everyday.who_displaced_my_jobs,
        everyday.why_did_my_job_fail,
        output.output_is_shown_as_a_terminal_would_and_downloaded_whole,
        output.an_open_page_follows_attempts_and_never_joins_two_jobs,
        advice.advice_holds_when_it_is_followed,
        overview.a_rollout_shows_how_far_it_is_and_keeps_its_failure,
        access.signing_in_by_form_until_the_token_is_revoked,
        access.a_member_starts_at_their_own_jobs_and_sees_no_others_output,
        nodes.nodes_are_found_as_one_types_and_after_back,
        layout.long_names_fit_a_phone,
        layout.a_mistyped_address_gets_a_page,
        usage.real_use_colours_the_map_and_is_charted,
        usage.usage_can_be_read_for_any_period_and_team,
    ],
    ids=lambda check: check.__name__,
)
