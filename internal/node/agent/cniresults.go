package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// DefaultCNIResults is where the CNI library keeps its results, for containerd and Nomad alike.
const DefaultCNIResults = "/var/lib/cni/results"

// cniResults reads which Pod has which address from the container runtime's
// own records. The CNI library writes a file when it has set up a Pod's network,
// before any container starts, and removes it when it has torn that down.
type cniResults struct {
	dir string
	// booted is when this machine started, by the clock of then. Older files outlived their Pods.
	booted time.Time
	files  map[string]cniResult // as last read, by name
}

// cniResult is what matters of one file.
type cniResult struct {
	written   time.Time
	pod       string
	addresses []netip.Addr
}

// podsByAddress has the uids of this node's Pods, or the IDs of its Nomad allocations.
type podsByAddress map[netip.Addr]string

func (c *cniResults) read() (podsByAddress, error) {
	entries, err := os.ReadDir(c.dir)
	if err != nil {
		return podsByAddress{}, fmt.Errorf("reading the container runtime's CNI results: %w; check --cni-results", err)
	}
	files, newest := map[string]cniResult{}, map[netip.Addr]time.Time{}
	pods := podsByAddress{}
	if now := bootTime(); now.Before(c.booted) {
		c.booted = now
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil || !info.Mode().IsRegular() || info.ModTime().Before(c.booted) {
			continue
		}
		result := c.files[entry.Name()]
		if !result.written.Equal(info.ModTime()) {
			result, err = readCNIResult(filepath.Join(c.dir, entry.Name()))
			result.written = info.ModTime()
		}
		if err != nil {
			continue // it is being written or removed, and either makes us read again
		}
		files[entry.Name()] = result
		for _, address := range result.addresses {
			// A failed teardown leaves its file behind, so the latest one decides.
			if result.written.After(newest[address]) {
				pods[address], newest[address] = result.pod, result.written
			}
		}
	}
	c.files = files
	return pods, nil
}

func readCNIResult(path string) (result cniResult, err error) {
	var file struct {
		Container string      `json:"containerId"`
		Args      [][2]string `json:"cniArgs"`
		Result    struct {
			IPs []struct {
				Address netip.Prefix `json:"address"`
			} `json:"ips"`
		} `json:"result"`
	}
	text, err := os.ReadFile(path)
	if err = errors.Join(err, json.Unmarshal(text, &file)); err != nil {
		return result, err
	}
	result.pod = file.Container // Nomad puts its allocation's ID there
	for _, arg := range file.Args {
		if arg[0] == "K8S_POD_UID" {
			result.pod = arg[1]
		}
	}
	for _, ip := range file.Result.IPs {
		result.addresses = append(result.addresses, ip.Address.Addr().Unmap())
	}
	return result, nil
}

// bootFile has the time of the present boot, as the first agent since then saw it.
const bootFile = "boot.json"

// firstBootTime returns that time. The kernel's own moves with each step of the
// clock, which would make running Pods' files look older than the boot.
func (a *agent) firstBootTime() time.Time {
	var saved struct {
		Boot string    `json:"boot"`
		At   time.Time `json:"at"`
	}
	path := filepath.Join(a.DataDir, bootFile)
	if a.DataDir == "" || readJSON(path, &saved) != nil || saved.Boot != a.identity.Process.Boot {
		saved.Boot, saved.At = a.identity.Process.Boot, bootTime()
		if a.DataDir != "" && os.MkdirAll(a.DataDir, 0o700) == nil {
			_ = writeJSON(path, saved) // saving the state tells of a directory that takes no files
		}
	}
	return saved.At
}

// bootTime returns the zero time on a system that does not tell.
func bootTime() time.Time {
	stat, _ := os.ReadFile("/proc/stat")
	for line := range strings.Lines(string(stat)) {
		if text, ok := strings.CutPrefix(line, "btime "); ok {
			seconds, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
			return time.Unix(seconds, 0)
		}
	}
	return time.Time{}
}
