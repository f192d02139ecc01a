"""The checks, which are all run on every back end."""

import pytest

from tests.support.pages import (
    access,
    advice,
    events,
    everyday,
    layout,
    nodes,
    output,
    overview,
    usage,
    waiting,
)

_CHECKS = (
    everyday.where_is_my_service,
    everyday.who_displaced_my_jobs,
    everyday.why_did_my_job_fail,
    output.output_is_shown_as_a_terminal_would_and_downloaded_whole,
    output.long_output_keeps_its_end_and_the_readers_place,
    output.an_open_page_follows_attempts_and_never_joins_two_jobs,
    advice.advice_holds_when_it_is_followed,
    waiting.a_job_shows_its_parent_and_when_it_will_start,
    waiting.the_calendar_shows_what_a_window_stops_and_a_reservation_cuts,
    overview.a_rollout_shows_how_far_it_is_and_keeps_its_failure,
    access.signing_in_by_form_until_the_token_is_revoked,
    access.a_member_starts_at_their_own_jobs_and_sees_no_others_output,
    nodes.nodes_are_found_by_selector_name_and_label_and_after_back,
    nodes.a_nodes_page_shows_the_health_checks_that_pass_and_fail,
    layout.long_names_fit_a_phone_on_every_page,
    layout.a_mistyped_address_gets_a_page,
    events.events_are_filtered_and_go_on_to_older_ones,
    # These need samples. So late, they seldom have to wait for them.
    usage.real_use_colours_the_map_and_is_charted,
    usage.only_a_job_that_is_known_to_be_idle_is_marked,
    usage.usage_can_be_read_for_any_period_and_team,
    overview.neither_an_edit_nor_a_frozen_server_misleads,
)
on_every_back_end = pytest.mark.parametrize("check", _CHECKS, ids=lambda check: check.__name__)
