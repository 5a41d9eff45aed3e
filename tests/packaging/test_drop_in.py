from provider.support import run_script


def test_the_drop_in_module_registers_a_working_provider(tmp_path):
    script = """
        import onnxruntime_ep_iree as iree_ep

        assert iree_ep.get_ep_names() == [iree_ep.get_ep_name()] == ["IREE"]
        ort.register_execution_provider_library(iree_ep.get_ep_name(), iree_ep.get_library_path())
        assert_works(open_session())
    """
    run_script(script, tmp_path)
