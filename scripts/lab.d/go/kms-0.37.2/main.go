// A KMS v2 plugin for tests. Its one key is in a file, which stands for a service outside the cluster.
//
// usage: kms-plugin SOCKET KEY_FILE
package main

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"fmt"
	"log"
	"os"
	"time"

	"k8s.io/kms/pkg/service"
)

type plugin struct {
	aead  cipher.AEAD
	keyID string
}

func (p plugin) Status(context.Context) (*service.StatusResponse, error) {
	return &service.StatusResponse{Version: "v2", Healthz: "ok", KeyID: p.keyID}, nil
}

func (p plugin) Encrypt(_ context.Context, _ string, plain []byte) (*service.EncryptResponse, error) {
	return &service.EncryptResponse{Ciphertext: p.aead.Seal(nil, nil, plain, nil), KeyID: p.keyID}, nil
}

func (p plugin) Decrypt(_ context.Context, _ string, request *service.DecryptRequest) ([]byte, error) {
	if request.KeyID != p.keyID {
		return nil, fmt.Errorf("there is no key %s", request.KeyID)
	}
	return p.aead.Open(nil, nil, request.Ciphertext, nil)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: kms-plugin SOCKET KEY_FILE")
	}
	socket, key := os.Args[1], sha256.Sum256(must(os.ReadFile(os.Args[2])))
	id := sha256.Sum256(key[:])
	aead := must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(key[:]))))
	_ = os.Remove(socket) // a killed run leaves it behind
	log.Fatal(service.NewGRPCService(socket, 5*time.Second, plugin{aead, fmt.Sprintf("%x", id[:8])}).ListenAndServe())
}
