# The closing report is part of the `stoker` program, so its sources are compiled again here.
stoker_add_test(job_history_test
  SOURCES job_history_test.cpp
          ${PROJECT_SOURCE_DIR}/services/cli/job_text.cpp
          ${PROJECT_SOURCE_DIR}/services/cli/run_report.cpp
  LIBRARIES nlohmann_json::nlohmann_json)
