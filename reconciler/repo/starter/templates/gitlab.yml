# Validates each merge request, and links its plan there. For a comment as well, set the masked CI/CD
# variable RECONCILER_GITLAB_TOKEN to a project access token (role Reporter, scope api).
# To plan against the real cluster, set RECONCILER_SERVER, and the masked variable RECONCILER_TOKEN from
# `reconciler token create --role plan`. A fork's pipeline gets neither.
@WORKFLOW@"reconciler @NAME@":
  stage: @STAGE@
  needs: []  # starts at once, and fetches no artifacts
  image: python:3.11
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH && $CI_COMMIT_BRANCH != $CI_DEFAULT_BRANCH && $CI_PIPELINE_SOURCE =~ /^(push|web|api)$/
  # The project's defaults for these are meant for other images.
  before_script: []
  after_script: []
  services: []
  cache: []
  variables:
    # What pip installs: git+https://HOST/PATH@COMMIT, or a wheel's URL or path.
    INSTALL_FROM:
      value: @INSTALL_FROM@
      expand: false
    CLUSTER_DIR:
      value: @FOLDER@
      expand: false
    GIT_DEPTH: "0"  # the base, and the commits' trailers
  script:
    - python -m pip install --quiet -- "${INSTALL_FROM:?set it in this pipeline}"
    - |
      if [ -n "${CI_MERGE_REQUEST_IID:-}" ] && [ "$CI_PROJECT_ID" != "$CI_MERGE_REQUEST_PROJECT_ID" ]; then
        # A fork's own copy of the target branch may be old, so the base is where the branch left it.
        base=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}
      else
        target=${CI_MERGE_REQUEST_TARGET_BRANCH_NAME:-$CI_DEFAULT_BRANCH}  # a branch's pipeline isn't told the target
        base=origin/$target
        git fetch --quiet origin "+refs/heads/$target:refs/remotes/$base"
      fi
    - |
      # An invalid repo goes on to the comment, so that its errors replace the last plan.
      status=0
      reconciler validate "$CLUSTER_DIR" --base "$base" || status=1
      cluster=(--offline)
      if [ -f "$CLUSTER_DIR/snapshot.json" ]; then cluster=(--observed "$CLUSTER_DIR/snapshot.json"); fi
      if [ -n "${RECONCILER_SERVER:-}" ] && [ -n "${RECONCILER_TOKEN:-}" ]; then cluster=(--server "$RECONCILER_SERVER"); fi
      reconciler plan "$CLUSTER_DIR" --base "$base" "${cluster[@]}" -o markdown > reconciler-plan.md || status=1
    - |
      # Where quotas, pools or fair-share settings change, past jobs are played under both revisions.
      simulate() {
        jobs=$CLUSTER_DIR/history.jsonl nodes=$CLUSTER_DIR/snapshot.json
        if [ "${cluster[0]}" = --server ]; then
          jobs=$(mktemp) nodes=$(mktemp)
          timeout 2m reconciler history --since 30d "${cluster[@]}" > "$jobs" || return
          timeout 1m reconciler snapshot "${cluster[@]}" > "$nodes" || return
        fi
        if [ ! -s "$jobs" ]; then return 0; fi
        on=(--workload "$jobs")
        if [ -f "$nodes" ]; then on+=(--observed "$nodes"); fi
        timeout 5m reconciler simulate "$CLUSTER_DIR" --base "$base" "${on[@]}" -o markdown
      }
      if grep -qx '<!-- reconciler-simulate -->' reconciler-plan.md; then
        played=$(simulate) || played="_The simulation failed, or took too long. The job's log has more._"
        printf '\n%s\n' "$played" >> reconciler-plan.md
      fi
    - |
      # A merge request that leaves the cluster alone gets no new comment.
      new=--create
      if git --literal-pathspecs diff --quiet "$base...HEAD" -- "$CLUSTER_DIR"; then new=--no-create; fi
      if [ -n "${RECONCILER_GITLAB_TOKEN:-}" ] && [ -n "${CI_MERGE_REQUEST_IID:-}${CI_OPEN_MERGE_REQUESTS:-}" ]; then
        reconciler comment reconciler-plan.md --key "@NAME@" "$new"
      fi
    - exit "$status"
  artifacts:
    when: always
    expose_as: plan
    paths: [reconciler-plan.md]
