from warmroute.wire import forms


def test_a_model_can_be_set_in_a_part_whose_head_runs_into_the_next_boundary():
    form = b'--b\r\ncontent-disposition: form-data; name="model"\r\n\r\n--b--\r\n'
    kind = b"multipart/form-data; boundary=b"
    assert forms.read(form, kind)["model"] == ""
    assert forms.read(forms.with_model(form, "whisper"), kind)["model"] == "whisper"
