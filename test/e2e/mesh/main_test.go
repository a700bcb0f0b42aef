//go:build e2e && linux

// Package mesh_test runs sidecars and relays as the berth program does.
package mesh_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// TestMain makes this binary the stand-in for the two programs of the
// count-dash job, when its argument names one.
func TestMain(m *testing.M) {
	switch os.Args[len(os.Args)-1] {
	case "counting":
		serve(":"+os.Getenv("PORT"), func() (string, error) { return "count", nil })
	case "dashboard":
		serve(":"+os.Getenv("NOMAD_PORT_http"), func() (string, error) {
			return get(&http.Transport{}, "http://"+os.Getenv("NOMAD_UPSTREAM_ADDR_counting"))
		})
	}
	os.Exit(m.Run())
}

func serve(address string, answer func() (string, error)) {
	http.HandleFunc("/health", func(http.ResponseWriter, *http.Request) {})
	http.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		text, err := answer()
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
		}
		fmt.Fprint(w, text)
	})
	fmt.Println("listening on", address)
	fmt.Println(http.ListenAndServe(address, nil))
	os.Exit(1)
}

// get asks over a new connection.
func get(transport *http.Transport, url string, header ...string) (string, error) {
	defer transport.CloseIdleConnections()
	req := must(http.NewRequest(http.MethodGet, url, nil))
	req.Header["Authorization"] = header
	resp, err := (&http.Client{Transport: transport, Timeout: 2 * time.Second}).Do(req)
	if err != nil {
		return "", err
	}
	defer func() { _ = resp.Body.Close() }()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", resp.Status, body)
	}
	return string(body), err
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// folder is a temporary directory with a name short enough for unix sockets.
type folder string

func newFolder(t testing.TB) folder {
	dir := must(os.MkdirTemp("", "mesh"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return folder(dir)
}

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) write(name, content string) string {
	if err := os.WriteFile(f.path(name), []byte(content), 0o600); err != nil {
		panic(err)
	}
	return f.path(name)
}
