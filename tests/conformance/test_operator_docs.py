def test_the_operator_page_agrees_with_the_rules(run_script):
    run_script("scripts/generate_operator_docs.py", "--check")
