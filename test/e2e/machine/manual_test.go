//go:build e2e && linux

package machine_test

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

var deb = flag.String("deb", "", "the package to install, in place of one that is built from this checkout")

// block is an example in the manual: a file, if its first line is a comment
// with a path, and else a script.
type block struct{ path, text string }

// section returns the examples between a page's heading and the next.
func section(t *testing.T, page, heading string, want int) (blocks []block) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(lab.Root(t), "docs", page))
	must(t, err)
	_, text, _ := strings.Cut(string(data), "\n## "+heading+"\n")
	text, _, _ = strings.Cut(text, "\n##")
	for _, match := range regexp.MustCompile("(?s)```(\\w+)\n(?:# (/\\S+)\n)?(.*?)```").FindAllStringSubmatch(text, -1) {
		b := block{path: match[2], text: match[3]}
		if match[1] == "console" {
			b.text = regexp.MustCompile(`(?m)^[#$] `).ReplaceAllString(b.text, "")
		}
		blocks = append(blocks, b)
	}
	if len(blocks) != want {
		t.Fatalf("%s has %d examples under %q, and this test knows of %d", page, len(blocks), heading, want)
	}
	return blocks
}

// follow does as the examples say, and returns what the last script printed.
func (g *guest) follow(t *testing.T, blocks ...block) (out string) {
	t.Helper()
	for _, b := range blocks {
		if b.path != "" {
			g.write(t, b.path, b.text)
		} else {
			out = g.run(t, b.text)
		}
	}
	return out
}

// bootWithBerth starts a guest with Docker, nftables.service and the package.
// It has this test binary as /mnt/helper, and test/peers/echo as /mnt/echo.
func bootWithBerth(t *testing.T) *guest {
	files := t.TempDir()
	if *deb != "" {
		sh(t, "cp "+*deb+" "+files+"/berth_0_amd64.deb")
	} else {
		// One platform, and no -trimpath, so that the build cache serves.
		sh(t, "VERSION=v1.2.3 PLATFORMS=linux/amd64 GO_BUILD_FLAGS= DIST="+files+" scripts/dist")
	}
	self, err := os.Executable()
	must(t, err)
	sh(t, "cp "+self+" "+files+"/helper; CGO_ENABLED=0 go build -o "+files+" ./test/peers/echo")
	g := boot(t, files)
	g.run(t, "ln -s /mnt/*.deb .; systemctl enable --now nftables; systemctl enable --now --no-block containerd docker.socket docker")
	g.follow(t, section(t, "production.md", "Install", 1)...)
	return g
}

// The services that the tests give the guest. Each is for the office alone.
const (
	workloadPort  = 7100
	plainPort     = 7160
	dropInPort    = 7180
	containerPort = 5432
)

// startServices starts a plain service, a container, and nginx with the manual's
// drop-in, each also at boot. Claim makes a claim, and claimEnv is added to nginx's settings.
func (g *guest) startServices(t *testing.T, claim, claimEnv string) {
	t.Helper()
	// It has no order, so it listens before the network is up and after it is down.
	g.write(t, "/etc/systemd/system/plain.service", `
[Service]
ExecStart=/bin/busybox httpd -f -p 7160
[Install]
WantedBy=multi-user.target`)
	g.run(t, claim+" plain --port http,host=7160; systemctl enable --now plain")

	g.run(t, `mkdir -p image/bin; cp /bin/busybox image/bin; tar -C image -c . | docker import - busybox
		docker run -d --name db --restart always --stop-timeout 0 -p 5432:80 busybox busybox httpd -f`)

	g.run(t, "sed -i 's/80 default_server/7180 default_server/' /etc/nginx/sites-available/default; systemctl enable nginx")
	settings, rest, _ := strings.Cut(section(t, "plain-host.md", "systemd", 2)[0].text, "\n")
	g.run(t, settings+"\necho '"+claimEnv+"' >>/etc/berth/claims/nginx.env\n"+rest)
}
