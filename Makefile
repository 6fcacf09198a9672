PREFIX ?= /usr/local
DESTDIR ?=
# `static` needs no hwloc or glibc on the node. `dynamic` is for distributions without libhwloc.a.
LINK ?= static

CARGO ?= cargo
PYTHON := /usr/bin/python3
TRIPLE := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
# Naming the target keeps the static flag from cargo's own macros, and the two builds apart.
STATIC := target/$(TRIPLE)/release
MAIN := $(if $(filter static,$(LINK)),$(STATIC),target/release)/cpusetctl
BUILD_PACKAGES := build-essential pkg-config libhwloc-dev libudev-dev
TEST_PACKAGES := hwloc-nox $(shell cat vm-tests/packages.txt)
LIBEXEC := $(DESTDIR)$(PREFIX)/libexec/cpusetctl

.PHONY: all static dynamic install stage demo test unit-test vm-test build-tools test-tools clean

all: $(LINK)

# hwloc asks to be linked with udev, which has no static library: see src/sys/udev_stubs.rs.
static: build-tools
	mkdir -p target/stubs
	test -e target/stubs/libudev.a || printf '!<arch>\n' > target/stubs/libudev.a
	RUSTFLAGS='-C target-feature=+crt-static -C relocation-model=static -L native=$(CURDIR)/target/stubs' \
	    $(CARGO) build --release --locked --target $(TRIPLE) --target-dir target

# The starter and its helper are static even here, so that a job's LD_PRELOAD can't break them.
dynamic: build-tools
	$(CARGO) build --release --locked --target-dir target --bin cpusetctl
	RUSTFLAGS='-C target-feature=+crt-static' $(CARGO) build --release --locked --target $(TRIPLE) \
	    --target-dir target --bin cpusetctl-starter --bin cpusetctl-join

install: all
	install -D -s -m 755 $(MAIN) $(DESTDIR)$(PREFIX)/bin/cpusetctl
	install -D -s -m 755 $(STATIC)/cpusetctl-starter $(LIBEXEC)/cpusetctl-starter
	install -D -s -m 4755 $(STATIC)/cpusetctl-join $(LIBEXEC)/cpusetctl-join

stage:
	$(MAKE) install DESTDIR=$(CURDIR)/target/stage PREFIX=/usr

demo: stage test-tools
	$(PYTHON) vm-tests/demo.py

test: unit-test vm-test

unit-test: build-tools test-tools
	$(CARGO) test --locked $(if $(CPUSETCTL_CORPUS),-- --include-ignored)

vm-test: stage test-tools
	$(PYTHON) -m pytest vm-tests

build-tools:
	@.ci/debian-packages $(BUILD_PACKAGES)

test-tools:
	@.ci/debian-packages $(TEST_PACKAGES)

clean:
	rm -rf target
