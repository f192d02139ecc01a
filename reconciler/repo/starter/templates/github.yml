# Validates each pull request, and keeps one comment on it with its plan. To plan against the real cluster,
# set the variable RECONCILER_SERVER, and the secret RECONCILER_TOKEN from `reconciler token create --role plan`.
name: "reconciler @NAME@"

on: [pull_request, merge_group]  # without the second, a merge queue would wait for this check for ever

permissions:
  contents: read
  pull-requests: write  # for the comment; a fork's token is read-only all the same

concurrency:  # an older run must not overwrite a newer plan
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # What pip installs: git+https://HOST/PATH@COMMIT, or a wheel's URL or path.
  INSTALL_FROM: @INSTALL_FROM@
  CLUSTER_DIR: @FOLDER@

jobs:
  plan:
    name: "plan @NAME@"
    runs-on: ubuntu-latest
    timeout-minutes: 15
    env:
      QUEUE_BASE: ${{ github.event.merge_group.base_sha }}  # empty for a pull request
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # the base branch, and the commits' trailers
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install
        id: install
        run: python -m pip install --quiet -- "${INSTALL_FROM:?set it in this workflow}"

      - name: Validate
        run: reconciler validate "$CLUSTER_DIR" --base "${QUEUE_BASE:-origin/$GITHUB_BASE_REF}" -o github

      # These run for an invalid repo too, so that its errors replace the last plan.
      - name: Plan
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        shell: bash
        env:
          RECONCILER_SERVER: ${{ vars.RECONCILER_SERVER }}
          RECONCILER_TOKEN: ${{ secrets.RECONCILER_TOKEN }}  # empty for a pull request from a fork
        run: |
          cluster=(--offline)
          if [ -f "$CLUSTER_DIR/snapshot.json" ]; then cluster=(--observed "$CLUSTER_DIR/snapshot.json"); fi
          if [ -n "$RECONCILER_SERVER" ] && [ -n "$RECONCILER_TOKEN" ]; then cluster=(--server "$RECONCILER_SERVER"); fi
          reconciler plan "$CLUSTER_DIR" --base "${QUEUE_BASE:-origin/$GITHUB_BASE_REF}" "${cluster[@]}" -o markdown |
            tee "$RUNNER_TEMP/plan.md" >> "$GITHUB_STEP_SUMMARY"

          # Where quotas, pools or fair-share settings change, past jobs are played under both revisions.
          if ! grep -qx '<!-- reconciler-simulate -->' "$RUNNER_TEMP/plan.md"; then exit 0; fi
          simulate() {
            jobs=$CLUSTER_DIR/history.jsonl nodes=$CLUSTER_DIR/snapshot.json
            if [ "${cluster[0]}" = --server ]; then
              jobs=$RUNNER_TEMP/history.jsonl nodes=$RUNNER_TEMP/snapshot.json
              timeout 2m reconciler history --since 30d "${cluster[@]}" > "$jobs" || return
              timeout 1m reconciler snapshot "${cluster[@]}" > "$nodes" || return
            fi
            if [ ! -s "$jobs" ]; then return 0; fi
            on=(--workload "$jobs")
            if [ -f "$nodes" ]; then on+=(--observed "$nodes"); fi
            timeout 5m reconciler simulate "$CLUSTER_DIR" --base "${QUEUE_BASE:-origin/$GITHUB_BASE_REF}" "${on[@]}" -o markdown
          }
          played=$(simulate) || played="_The simulation failed, or took too long. The job's log has more._"
          printf '\n%s\n' "$played" | tee -a "$RUNNER_TEMP/plan.md" >> "$GITHUB_STEP_SUMMARY"

      - name: Comment
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          if [ -n "${QUEUE_BASE:-}" ]; then exit 0; fi  # a merge queue's run has no pull request
          # A pull request that leaves the cluster alone gets no new comment.
          new=--create
          if git --literal-pathspecs diff --quiet "origin/$GITHUB_BASE_REF...HEAD" -- "$CLUSTER_DIR"; then new=--no-create; fi
          reconciler comment "$RUNNER_TEMP/plan.md" --key "@NAME@" "$new"
