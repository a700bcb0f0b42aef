package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/wait"
)

// Local tells the commands on a host about its agent. It holds no secret.
type Local struct {
	Node    string   `json:"node"`
	Servers []string `json:"servers"`
	CAFile  string   `json:"caFile,omitempty"`
	// Relay is the address of the agent's xDS relay, if it has one.
	Relay string `json:"relay,omitempty"`
	// Unready says why the agent does not do its whole job, if it does not.
	Unready string `json:"unready,omitempty"`
}

// ReadLocal describes the agent that runs in this network namespace. It
// returns false if there is none, whatever files a dead one has left.
func ReadLocal() (Local, bool) {
	for _, dir := range disk.RunDirs() {
		if local, ok := readLocal(filepath.Join(dir, localName("agent", ".json"))); ok {
			return local, true
		}
	}
	return Local{}, false
}

func readLocal(path string) (local Local, ok bool) {
	file, err := os.Open(path)
	if err != nil {
		return Local{}, false
	}
	defer func() { _ = file.Close() }()
	if !heldByAnother(file) || json.NewDecoder(file).Decode(&local) != nil {
		return Local{}, false
	}
	return local, true
}

// RunDir returns the directory in which an agent of this user keeps its socket and its sign of life.
func RunDir() string { return disk.RunDirs()[0] }

// localName differs between network namespaces, which are different nodes
// even where they share their files.
func localName(name, extension string) string {
	if namespace := networkNamespace(); namespace != "" {
		return name + "-" + namespace + extension
	}
	return name + extension
}

// networkNamespace returns the number of this process's network namespace, or
// "" on a system that has none.
func networkNamespace() string {
	namespace, _ := os.Readlink("/proc/self/ns/net")
	return strings.Trim(namespace, "net:[]")
}

// announce keeps the file that ReadLocal reads, unless another agent does.
func (a *agent) announce(ctx context.Context) {
	path := filepath.Join(RunDir(), localName("agent", ".json"))
	local := Local{Node: a.Node, Relay: a.Relay}
	if a.CAFile != "" {
		local.CAFile, _ = filepath.Abs(a.CAFile)
	}
	var file *os.File
	for {
		told := local
		local.Unready = a.unready()
		if local.Servers = a.LocalServers; local.Servers == nil {
			local.Servers = a.Client.Servers()
		}
		if _, kept := readLocal(path); !kept || file != nil && (!slices.Equal(told.Servers, local.Servers) || told.Unready != local.Unready) {
			next, err := writeLocal(path, local)
			_ = file.Close() // only now, so that there is a sign of life throughout; nil at first
			file = next
			a.complain("cannot tell local commands about this agent; give them --node, or set BERTH_RUN_DIR", err)
		}
		if !wait.For(ctx, surveyInterval) {
			break
		}
	}
	if mine, err := file.Stat(); err == nil {
		if there, err := os.Stat(path); err == nil && os.SameFile(mine, there) {
			_ = os.Remove(path)
		}
		_ = file.Close()
	}
}

// unready gives [Local.Unready]. Losing the servers is no reason once they have been
// reached: Kubernetes replaces all Pods of a DaemonSet at once that are not ready.
func (a *agent) unready() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	_, unseen := a.unseenPods()
	switch frozen := a.known.Frozen.Ranges.Names(); {
	case a.problem != "":
		return "it cannot apply its rules: " + a.problem
	case a.reached.IsZero():
		return "no server has taken its heartbeat yet; see its log"
	case len(frozen) > 0:
		return fmt.Sprintf("it keeps ranges %v, which the servers have lost or loosened, so its node takes no claims; see its log", frozen)
	}
	return unseen
}

// writeLocal returns the file open and locked. The lock is the sign of life.
func writeLocal(path string, local Local) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".agent-")
	if err != nil {
		// Without the temporary name, the error is the same at each try.
		return nil, &os.PathError{Op: "write", Path: path, Err: errors.Unwrap(err)}
	}
	if err = errors.Join(lockFile(file), file.Chmod(0o644), json.NewEncoder(file).Encode(local)); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = file.Close()
		_ = os.Remove(file.Name())
		return nil, err
	}
	return file, nil
}
