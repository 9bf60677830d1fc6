# The job waits for three lab machines, and holds them for as long as the tests run.
# Set RINGYARD_TOKEN, a submitter's token, as a masked variable of the project.
variables:
  RINGYARD_URL: https://ringyard.example.com:7401

system-tests:
  timeout: 2h  # The wait counts too.
  script:
    - ringyard run --id "gitlab-$CI_JOB_ID" --cpu 4 --memory 8Gi --count 3 --wait 30m -- make system-test
  retry:
    max: 2
    exit_codes: 75  # It got no place, or lost it.
