from benchmarks.machine import processor_name


def test_processors_of_one_name_are_told_apart_by_their_instructions(tmp_path):
    def name(flags):
        (path := tmp_path / "cpuinfo").write_text(
            f"processor\t: 0\nmodel name\t: AMD EPYC\nflags\t\t: {flags}\n\n"
        )
        return processor_name(path)

    assert name("sse2") == "AMD EPYC"
    assert name("sse2 avx2") == "AMD EPYC (AVX2)"
    assert name("avx512_bf16 avx2 avx512f avx512_vnni avx_vnni") == "AMD EPYC (AVX2, AVX-512, VNNI, bf16)"
    assert processor_name(tmp_path / "missing")
