//go:build e2e && linux

package kube_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// registry is on the node's loopback, where containerd asks for no TLS.
const registry = "127.0.0.1:5000"

const registryConfig = `{version: 0.1, log: {level: warn}, storage: {filesystem: {rootdirectory: %q}}, http: {addr: "` + registry + `"}}`

// output runs a program of this machine's in a directory.
func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return string(out)
}

// makeDist returns the packaged chart and the image of "make dist".
func makeDist(t *testing.T) (chart, image string) {
	dist := t.TempDir()
	// One platform, and no -trimpath, so that the build cache serves.
	output(t, lab.Root(t), "make", "dist", "VERSION=v1.2.3+test", "PLATFORMS=linux/"+runtime.GOARCH, "GO_BUILD_FLAGS=", "DIST="+dist)
	checked := output(t, dist, "sha256sum", "--check", "SHA256SUMS")
	chart, image = "berth_1.2.3+test_chart.tgz", "berth_1.2.3+test_image.tar"
	must(t, contains(checked, chart+": OK"))
	must(t, contains(checked, image+": OK"))
	return filepath.Join(dist, chart), filepath.Join(dist, image)
}

func startRegistry(t *testing.T, h *lab.Host) {
	dir := t.TempDir()
	config := filepath.Join(dir, "config.yaml")
	must(t, os.WriteFile(config, fmt.Appendf(nil, registryConfig, dir), 0o600))
	h.Start(lab.Peer(t, "docker-registry"), "serve", config)
	lab.Eventually(t, "the registry", func() error { return equal(answers(h, "tcp", registry, time.Second), true) })
}

// push runs the manual's command.
func push(t *testing.T, h *lab.Host, image string) {
	lab.Peer(t, "skopeo")
	h.Run("make", "-C", lab.Root(t), "push", "IMAGE="+image, "REPOSITORY="+registry+"/berth", "PUSH_FLAGS=--dest-tls-verify=false")
}

func TestTheImageIsPushedWithEveryArchitecture(t *testing.T) {
	h, dir := lab.NewHost(t, "builder"), t.TempDir()
	for _, arch := range []string{"amd64", "arm64"} {
		output(t, dir, "sh", "-c", `mkdir $0; echo $0 | tee $0/berth >$0/berth-kube`, arch)
	}
	for _, archive := range []string{"first.tar", "second.tar"} {
		output(t, dir, filepath.Join(lab.Root(t), "scripts", "image"), archive, "1.2.3", "amd64=amd64", "arm64=arm64")
	}
	output(t, dir, "cmp", "first.tar", "second.tar")
	startRegistry(t, h)
	push(t, h, filepath.Join(dir, "first.tar"))
	for _, arch := range []string{"amd64", "arm64"} {
		pulled := filepath.Join(dir, "pulled-"+arch)
		h.Run(lab.Peer(t, "skopeo"), "--override-arch", arch, "copy", "--src-tls-verify=false", "docker://"+registry+"/berth:1.2.3", "dir:"+pulled)
		var manifest struct{ Layers []struct{ Digest string } }
		must(t, json.Unmarshal([]byte(output(t, pulled, "cat", "manifest.json")), &manifest))
		layer := strings.TrimPrefix(manifest.Layers[0].Digest, "sha256:")
		must(t, equal(output(t, pulled, "tar", "xOf", layer, "usr/local/bin/berth-kube"), arch+"\n"))
		must(t, contains(output(t, pulled, "tar", "xOf", layer, "etc/ssl/certs/ca-certificates.crt"), "\n-----BEGIN CERTIFICATE-----\n"))
	}
}
